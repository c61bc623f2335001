"""Passes a share of the gRPC calls to the release's other routers, and their answers back."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import grpc
from google.protobuf.message import Message

from instep_router.access.request_context import REQUEST_ID_HEADER, current_request
from instep_router.frontends.grpc.packing import PackedResponse
from instep_router.release.peer import FORWARDED, WROTE, Peer
from instep_router.release.release import DeclinedError, Release, declining, unreachable

Responses = AsyncGenerator[Message | PackedResponse, None]

_CONTEXTS = "instep.v1.ContextService/"
_ANSWERS = (
    *(
        f"instep.v1.InferenceService/{how}{what}"
        for how in ("", "Stream")
        for what in ("Chat", "Generate")
    ),
    "instep.v1.InfillService/",
    "instep.v1.EmbeddingService/",
    _CONTEXTS,
)
_DECLINED = {
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}


def is_shared(release: Release, route: str, headers: Mapping[str, str]) -> bool:
    """A draining router refuses calls as usual, since that is what moves a channel."""
    shared = release.splits and not release.draining
    return shared and route.startswith(_ANSWERS) and FORWARDED not in headers


async def shared_responses(
    release: Release, route: str, headers: Mapping[str, str], request: bytes, own: Responses
) -> Responses:
    """The answer of whichever router takes the call. `own` is this router's, not yet begun.

    Another router's failure is raised as its AioRpcError.
    """

    async def begin(peer: Peer | None) -> tuple[Message | PackedResponse | None, Responses]:
        if peer is None:
            with declining():
                return await anext(own, None), own
        responses = _relay(release, peer, route, headers, request)
        return await anext(responses, None), responses

    with release.tracking():
        first, rest = await release.answer(begin, lasting=route == f"{_CONTEXTS}CreateContext")
        async with contextlib.aclosing(rest):
            if first is not None:
                yield first
            async for response in rest:
                yield response


def pass_on_status(
    context: grpc.aio.ServicerContext[Any, Any], error: grpc.aio.AioRpcError
) -> None:
    current_request().forwarded = True
    context.set_trailing_metadata(tuple(error.trailing_metadata() or ()))
    context.set_code(error.code())
    context.set_details(error.details() or "")


async def _relay(
    release: Release, peer: Peer, route: str, headers: Mapping[str, str], request: bytes
) -> Responses:
    try:
        channel = await peer.channel()
    except OSError:
        raise DeclinedError(503, unreachable()) from None
    metadata = {
        name: value for name, value in headers.items() if name not in ("origin", "user-agent")
    }
    metadata |= {FORWARDED: "1", REQUEST_ID_HEADER: current_request().request_id}
    # On the wire, a unary call is a stream of one.
    method: Any = channel.unary_stream(f"/{route}")
    call = method(request, metadata=tuple(metadata.items()))
    begun = False
    try:
        async for response in call:
            if not begun:
                begun = current_request().forwarded = True
                release.count(peer)
            yield PackedResponse(response)
    except grpc.aio.AioRpcError as error:
        if REQUEST_ID_HEADER in (trailers := error.trailing_metadata() or ()):
            if not begun and error.code() in _DECLINED and WROTE not in trailers:
                raise DeclinedError(_DECLINED[error.code()], error) from None
            raise
    except asyncio.CancelledError:
        # gRPC also raises this when the channel is closed, and would then send our caller nothing.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
    else:
        return
    finally:
        call.cancel()
    # The connection broke. A change to a context may have been made, and must not be twice.
    if begun or route.startswith(_CONTEXTS):
        raise unreachable()
    raise DeclinedError(503, unreachable())
