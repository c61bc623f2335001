"""Writes JSON in pieces, so that a response of any size takes little memory and no long pause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import orjson
from starlette.types import Send

from instep_router.limits.pacing import between_pieces

_PIECE_BYTES = 64 * 1024
_JSON_TYPE = (b"content-type", b"application/json")
# JSON never holds this byte unescaped.
_GAP = b"\0"


@dataclass(frozen=True, slots=True)
class LazyArray:
    """An array whose items are made as they are written, `batch` at a time. It is written once."""

    items: Iterable[Any]
    batch: int = 1


def json_pieces(value: object) -> Iterator[bytes]:
    arrays: list[LazyArray] = []

    def leave_gap(array: LazyArray) -> orjson.Fragment:
        arrays.append(array)
        return orjson.Fragment(_GAP)

    data = orjson.dumps(value, leave_gap, orjson.OPT_PASSTHROUGH_DATACLASS)
    if not arrays:
        yield data
        return
    first, *others = data.split(_GAP)
    yield first
    for array, after in zip(arrays, others, strict=True):
        yield from _array_pieces(array)
        yield after


def event_pieces(chunks: Iterable[object]) -> Iterator[bytes]:
    """Server-sent events."""
    for chunk in chunks:
        yield b"data: "
        yield from json_pieces(chunk)
        yield b"\n\n"


def named_event_pieces(events: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """Server-sent events, each named after its `type`."""
    for event in events:
        yield f"event: {event['type']}\ndata: ".encode()
        yield from json_pieces(event)
        yield b"\n\n"


async def send_json(send: Send, content: object) -> None:
    """A whole response. A large one is chunked, since its length is not known."""
    pieces = json_pieces(content)
    body = _take(pieces)
    if len(body) < _PIECE_BYTES:
        await send_body(send, body)
        return
    await send({"type": "http.response.start", "status": 200, "headers": [_JSON_TYPE]})
    await send_pieces(send, chain([body], pieces))
    await send({"type": "http.response.body", "body": b""})


async def send_body(send: Send, body: bytes) -> None:
    """A whole response, of JSON that is already serialized."""
    headers = [(b"content-length", b"%d" % len(body)), _JSON_TYPE]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_pieces(send: Send, pieces: Iterator[bytes]) -> None:
    """Part of a body. `send` waits for a slow reader, so no more than a piece is ever made."""
    while body := _take(pieces):
        await send({"type": "http.response.body", "body": body, "more_body": True})
        if len(body) < _PIECE_BYTES:
            return
        await between_pieces()


def _take(pieces: Iterator[bytes]) -> bytes:
    """Shorter than `_PIECE_BYTES` only at the end."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= _PIECE_BYTES:
            break
    return b"".join(taken)


def _array_pieces(array: LazyArray) -> Iterator[bytes]:
    items, separator = iter(array.items), b""
    yield b"["
    while batch := list(islice(items, array.batch)):
        pieces = json_pieces(batch)
        # The batch's own brackets are left out.
        held = separator + next(pieces)[1:]
        for piece in pieces:
            yield held
            held = piece
        yield held[:-1]
        separator = b","
    yield b"]"
