"""What every call of `instep.v1` passes through: an id, the gate, time limits, and the journal."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message

from instep_core.errors import InvalidRequestError
from instep_core.runtime.timers import AwakeClock, awake_timeout
from instep_router.access.gate import check_origin, identify, is_local, require_admin
from instep_router.access.request_context import REQUEST_ID_HEADER, RequestContext, serving
from instep_router.config import RouterConfig
from instep_router.frontends.body_memory import BodyClaim
from instep_router.frontends.grpc.packing import serialize
from instep_router.frontends.grpc.parsing import parse_in_turn
from instep_router.frontends.grpc.status import set_failure
from instep_router.frontends.stalls import reader_stalled, upload_stalled
from instep_router.observability.access_log import AccessLog

_Context = grpc.aio.ServicerContext[Any, Any]

_ADMINISTRATION = {f"instep.v1.ClusterService/{m}" for m in ("ResetCache", "DrainWorker", "Scale")}
_CALLER_GONE = (grpc.aio.BaseError, asyncio.InvalidStateError)


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, config: RouterConfig, journal: AccessLog) -> None:
        self._config = config
        self._journal = journal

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

        # The wire is the same for every kind of call. With this kind, gRPC leaves it to us to
        # read the request, so a wrong key is refused first, and an upload has a time limit.
        return grpc.stream_stream_rpc_method_handler(call, response_serializer=serialize)

    async def _serve(
        self, handler: Any, route: str, headers: dict[str, str], context: _Context
    ) -> None:
        config, request, answered = self._config, None, False
        with serving(RequestContext.of(headers)) as exchange, BodyClaim() as claim:
            named = ((REQUEST_ID_HEADER, exchange.request_id),)
            try:
                # A gRPC-Web proxy passes a page's origin on.
                check_origin(config.access, headers)
                # grpcio does not show the call's host name. No browser can rebind to this port.
                local = is_local(config.access, _peer(context), "localhost", headers)
                exchange.caller = identify(config.access, headers.get("authorization"), local=local)
                if route in _ADMINISTRATION:
                    require_admin(config.access)
                kind = handler.request_deserializer
                request = await parse_in_turn(kind, await self._read(context), claim)
                if handler.response_streaming:
                    replies = handler.unary_stream(request, context)
                else:
                    replies = _only(partial(handler.unary_unary, request, context))
                await self._write(replies, context, named if handler.response_streaming else ())
                context.set_trailing_metadata(named)
                answered = True
            except _CALLER_GONE:
                pass  # That is no fault of the server.
            except Exception as error:
                set_failure(context, error, request, named)
            finally:
                self._journal.record(exchange, "grpc", route, answered=answered)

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
        replies: AsyncGenerator[Message, None],
        context: _Context,
        headers: tuple[tuple[str, str], ...],
    ) -> None:
        patience = self._config.client_timeout
        loop = asyncio.get_running_loop()
        clock = AwakeClock(patience / 5)
        writing_since: float | None = None
        timer: asyncio.TimerHandle

        # One timer for the call, since one for each message would be a cost on every token.
        def check() -> None:
            nonlocal timer
            now = clock()
            if writing_since is None or now - writing_since < patience:
                timer = loop.call_later(patience / 10, check)
            else:
                limit.reschedule(0)

        timer = loop.call_later(patience / 10, check)
        try:
            # gRPC would leave a cancelled generator to the garbage collector, and its jobs running.
            async with contextlib.aclosing(replies), asyncio.timeout(None) as limit:
                try:
                    async for reply in replies:
                        writing_since = clock()
                        if headers:
                            await context.send_initial_metadata(headers)
                            headers = ()
                        await context.write(reply)
                        writing_since = None
                finally:
                    timer.cancel()
        except TimeoutError:
            if limit.expired():
                raise reader_stalled(patience) from None
            raise


def _peer(context: _Context) -> str:
    """The address in `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    address = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
    return address.strip("[]")


async def _only(answer: Callable[[], Awaitable[Message]]) -> AsyncGenerator[Message, None]:
    yield await answer()
