"""Sends an answer to an HTTP client, and stops making it as soon as the client has gone."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from instep_router.frontends.error_table import describe
from instep_router.frontends.http.shared.errors import error_object
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.pieces import event_pieces, send_pieces

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx buffers the stream.
)


class CancellableResponse(Response):
    """A response that `answer` sends. It is cancelled when the client disconnects.

    Starlette would notice a disconnect only while streaming.
    """

    def __init__(self, answer: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(send))
        # The body has been read, so the only message left to receive is the disconnect.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answering, gone), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            gone.cancel()


async def start_stream(send: Send) -> None:
    """From here on the status has gone out, so a failure must be sent as an event."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})


async def end_stream(send: Send, *pieces: bytes) -> None:
    await send({"type": "http.response.body", "body": b"".join(pieces)})


async def send_events(send: Send, chunks: AsyncGenerator[Json, None], ending: bytes = b"") -> None:
    await start_stream(send)
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                await send_pieces(send, event_pieces([chunk]))
    except Exception as error:
        await end_stream(send, *event_pieces([error_object(describe(error))]), ending)
    else:
        await end_stream(send, ending)


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")
