"""Writes a turn's items for the store, and reads back those that a request refers to."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import orjson

from instep_core.errors import NotFoundError, RequestTooLargeError, quote
from instep_router.frontends.body_memory import BodyClaim
from instep_router.frontends.http.responses.items import Item, ItemReference, listed, read_item
from instep_router.frontends.http.responses.schemas import MAX_ITEMS
from instep_router.frontends.http.shared.objects import Json
from instep_router.limits import pacing
from instep_router.limits.validation import check_count
from instep_router.responses.store import ID_PREFIX, ResponseStore

T = TypeVar("T")

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


def item_id(prefix: str, response_id: str, number: int) -> str:
    """It names its response, so that a reference to it needs no index."""
    return f"{prefix}_{response_id.removeprefix(ID_PREFIX)}_{number}"


def serialized(value: object) -> bytes:
    """Also for what a caller's JSON may hold and orjson refuses, such as a huge integer."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return json.dumps(value).encode()


def turn_record(response_id: str, given: Iterable[Item], output: list[Json]) -> bytes:
    """An input item keeps its id unless it has none, or one that an earlier item has."""
    items: dict[str, Json] = {}
    for number, item in enumerate(item for item in given if type(item) is not Item):
        id_ = item.id if item.id and item.id not in items else item_id("in", response_id, number)
        items[id_] = listed(item) | {"id": id_}
    return serialized({"input": list(items.values()), "output": output})


class History:
    """Reads stored items for one request. They count as a body does, in size and in memory."""

    def __init__(self, store: ResponseStore, claim: BodyClaim, max_bytes: int) -> None:
        self._store = store
        self._claim = claim
        self._max_bytes = max_bytes
        self._size = 0

    async def before(self, previous_id: str | None) -> list[Item]:
        """All input and output up to the end of that response."""
        if previous_id is None:
            return []
        field = "previous_response_id"
        records = await self._store.history(previous_id, field)

        def read() -> list[Item]:
            turns = map(json.loads, records)
            items = [item for turn in turns for item in (*turn["input"], *turn["output"])]
            check_count(field, len(items), MAX_ITEMS)
            return list(map(read_item, items))

        return await self._parse(read, sum(map(len, records)), field)

    async def input_of(self, response_id: str) -> list[Json]:
        """All that came before that response's output."""
        field = "response_id"
        records = await self._store.history(response_id, field)

        def read() -> list[Json]:
            *earlier, last = map(json.loads, records)
            return [
                *(i for turn in earlier for i in turn["input"] + turn["output"]),
                *last["input"],
            ]

        return await self._parse(read, sum(map(len, records)), field)

    async def resolved(self, given: Sequence[Item]) -> list[Item]:
        """With the item that it stands for in place of each reference."""
        items, known = list(given), dict[str, Json]()
        for index, item in enumerate(given):
            if isinstance(item, ItemReference):
                field = f"input[{index}].id"
                if item.id not in known and (match := _ITEM_ID.fullmatch(item.id)):
                    known |= await self._output_of(ID_PREFIX + match[1], field)
                if item.id not in known:
                    raise NotFoundError(
                        f"{field} is {quote(item.id)}; expected the id of an output item of a "
                        "stored response. Send the item itself.",
                        field,
                    )
                # Each reference counts, since many may name one large item.
                self._count(len(serialized(known[item.id])), field)
                items[index] = read_item(known[item.id])
        return items

    async def _output_of(self, response_id: str, field: str) -> dict[str, Json]:
        data = await self._store.response(response_id, field)
        async with pacing.parsing(len(data)):
            return {item["id"]: item for item in json.loads(data)["output"]}

    async def _parse(self, read: Callable[[], T], size: int, field: str) -> T:
        self._count(size, field)
        if size <= pacing.SMALL_BODY_BYTES:
            return read()
        async with pacing.parsing(size):
            return await asyncio.to_thread(read)

    def _count(self, size: int, field: str) -> None:
        self._size += size
        if self._size > self._max_bytes:
            raise RequestTooLargeError(
                f"{field} brings the stored conversation to {self._size} bytes; the limit is "
                f"{self._max_bytes}. Send a shorter one in input.",
                field,
            )
        self._claim.resize(self._size)
