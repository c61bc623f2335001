"""Sends JSON objects as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.types import Send

from instep_router.frontends.error_table import describe
from instep_router.frontends.http.formatters import Json, error_object
from instep_router.frontends.http.pieces import event_pieces, send_pieces
from instep_router.frontends.http.responses import STREAM_HEADERS


async def send_events(send: Send, chunks: AsyncGenerator[Json, None], ending: bytes = b"") -> None:
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                await send_pieces(send, event_pieces([chunk]))
    except Exception as error:
        # The status has gone out already.
        ending = b"".join([*event_pieces([error_object(describe(error))]), ending])
    await send({"type": "http.response.body", "body": ending})
