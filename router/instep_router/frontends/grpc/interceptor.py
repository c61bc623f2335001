"""What every `instep.v1` call passes through: id, access checks, timeouts, access log."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message

from instep_core.errors import API_NAMES_HEADER, InvalidRequestError
from instep_core.runtime.timers import AwakeClock, awake_timeout
from instep_router.access.gate import check_origin, identify, is_local, require_admin
from instep_router.access.request_context import REQUEST_ID_HEADER, RequestContext, serving
from instep_router.config import RouterConfig
from instep_router.frontends.body_memory import BodyClaim
from instep_router.frontends.grpc.forwarding import (
    Responses,
    is_shared,
    pass_on_status,
    shared_responses,
)
from instep_router.frontends.grpc.packing import serialize
from instep_router.frontends.grpc.parsing import parse_in_turn
from instep_router.frontends.grpc.status import set_failure
from instep_router.frontends.stalls import reader_stalled, upload_stalled
from instep_router.observability.access_log import AccessLog
from instep_router.release.peer import WROTE
from instep_router.release.release import Release

_Context = grpc.aio.ServicerContext[Any, Any]

_ADMINISTRATION = {
    f"instep.v1.ClusterService/{method}"
    for method in (
        "ResetCache",
        "DrainWorker",
        "Scale",
        "LoadAdapter",
        "UnloadAdapter",
        "LoadWeights",
    )
}
_CALLER_GONE = (grpc.aio.BaseError, asyncio.InvalidStateError)


class RequestInterceptor(grpc.aio.ServerInterceptor):
    """The gRPC counterpart of the HTTP middleware. It also reads requests and sends errors."""

    def __init__(self, config: RouterConfig, access_log: AccessLog, release: Release) -> None:
        self._release = release
        self._config = config
        self._access_log = access_log

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        route = handler_call_details.method.removeprefix("/")
        if handler is None or not route.startswith("instep.v1."):
            return handler
        metadata = handler_call_details.invocation_metadata or ()
        headers = {name: value for name, value in metadata if isinstance(value, str)}

        async def call(_: object, context: _Context) -> None:
            await self._serve(handler, route, headers, context)

        # Every kind of call is the same on the wire. As a bidirectional stream, it leaves reading
        # to us, so a wrong key is refused before the upload, and the upload has a time limit.
        return grpc.stream_stream_rpc_method_handler(call, response_serializer=serialize)

    async def _serve(
        self, handler: Any, route: str, headers: dict[str, str], context: _Context
    ) -> None:
        config, request, answered = self._config, None, False
        with serving(RequestContext.of(headers)) as request_context, BodyClaim() as claim:
            named = ((REQUEST_ID_HEADER, request_context.request_id),)
            request_context.proto_names = API_NAMES_HEADER not in headers
            try:
                # A gRPC-Web proxy passes a page's origin on.
                check_origin(config.access, headers)
                # grpcio does not show the call's host name. No browser can rebind to this port.
                local = is_local(config.access, peer_address(context), "localhost", headers)
                request_context.caller = identify(
                    config.access, headers.get("authorization"), local=local
                )
                if route in _ADMINISTRATION:
                    require_admin(config.access)
                data = await self._read(context)
                request = await parse_in_turn(handler.request_deserializer, data, claim)
                if handler.response_streaming:
                    responses = handler.unary_stream(request, context)
                else:
                    responses = _only(partial(handler.unary_unary, request, context))
                if is_shared(self._release, route, headers):
                    responses = shared_responses(self._release, route, headers, data, responses)
                del data  # The claim counts only the parsed request.
                await self._write(responses, context, named if handler.response_streaming else ())
                context.set_trailing_metadata(named)
                answered = True
            except _CALLER_GONE:
                pass  # That is no fault of the server.
            except grpc.aio.AioRpcError as error:
                pass_on_status(context, error)
            except Exception as error:
                wrote = ((WROTE, "1"),) if request_context.wrote else ()
                set_failure(context, error, request, named + wrote)
            finally:
                self._access_log.record(request_context, "grpc", route, answered=answered)

    async def _read(self, context: _Context) -> bytes:
        try:
            async with awake_timeout(self._config.client_timeout):
                data = await context.read()
        except TimeoutError:
            raise upload_stalled(self._config.client_timeout) from None
        if not isinstance(data, bytes):
            raise InvalidRequestError("The call has no request message; expected one.")
        return data

    async def _write(
        self,
        responses: Responses,
        context: _Context,
        headers: tuple[tuple[str, str], ...],
    ) -> None:
        timeout = self._config.client_timeout
        loop = asyncio.get_running_loop()
        clock = AwakeClock(timeout / 5)
        writing_since: float | None = None
        timer: asyncio.TimerHandle

        # One timer for the call, since one for each message would be a cost on every token.
        def check() -> None:
            nonlocal timer
            now = clock()
            if writing_since is None or now - writing_since < timeout:
                timer = loop.call_later(timeout / 10, check)
            else:
                limit.reschedule(0)

        timer = loop.call_later(timeout / 10, check)
        try:
            # gRPC would leave a cancelled generator to the garbage collector, and its jobs running.
            async with contextlib.aclosing(responses), asyncio.timeout(None) as limit:
                try:
                    async for response in responses:
                        writing_since = clock()
                        if headers:
                            await context.send_initial_metadata(headers)
                            headers = ()
                        await context.write(response)
                        writing_since = None
                finally:
                    timer.cancel()
        except TimeoutError:
            if limit.expired():
                raise reader_stalled(timeout) from None
            raise


def peer_address(context: _Context) -> str:
    """The address in `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    address = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
    return address.strip("[]")


async def _only(answer: Callable[[], Awaitable[Message]]) -> AsyncGenerator[Message, None]:
    yield await answer()
