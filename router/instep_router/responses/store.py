"""Keeps each caller's responses, in whichever table the routers share."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

from prometheus_client import Counter

from instep_core.errors import NotFoundError, UnavailableError, quote
from instep_router.access.request_context import current_request
from instep_router.config import RouterConfig
from instep_router.contexts.store import stored_name
from instep_router.contexts.table_backend import TableCall

logger = logging.getLogger(__name__)

ID_PREFIX = "resp_"
SAVE_SECONDS = 10.0
"""The longest that a finished answer waits to be stored. The first one starts a process."""
PAUSE_SECONDS = 30.0
"""After a wait that long, answers go unstored for this long rather than each wait in turn."""

_ID = re.compile(f"{ID_PREFIX}[0-9a-f]{{32}}")


class ResponseStore:
    """The stored responses of the current request's caller. What they hold is opaque here.

    `field` is the field of the request that gave the id, for errors.
    """

    def __init__(
        self, table: TableCall, config: RouterConfig, saves: Mapping[str, Counter]
    ) -> None:
        """`saves` has a counter for each model."""
        self._saves = saves
        self._table = table
        self._idle = config.response_idle_timeout
        self._max_bytes = config.response_memory
        self._paused_until = 0.0
        self._failing = False

    async def save(self, id_: str, previous_id: str | None, items: bytes, response: bytes) -> bool:
        """Returns whether it was stored. A store that is full or away raises nothing."""
        if not self._max_bytes:
            return False
        parent = stored_name(previous_id) if previous_id else ""
        outcome = await self._save(stored_name(id_), parent, items, response)
        self._saves[current_request().model].labels(outcome).inc()
        return outcome == "stored"

    async def history(self, id_: str, field: str) -> tuple[bytes, ...]:
        """The items of each response of the chain that ends with this one, oldest first."""
        name = self._name(id_, field)
        missing, items = await self._call("history", name, self._idle)
        if missing == name:
            raise self._not_found(id_, field)
        if missing:
            raise NotFoundError(
                f"The response {id_!r} goes on from {missing.rpartition('/')[2]!r}, which is no "
                "longer stored. Send the whole conversation in input.",
                field,
            )
        return tuple(reversed(items))

    async def response(self, id_: str, field: str) -> bytes:
        response: bytes | None = await self._call("response", self._name(id_, field), self._idle)
        if response is None:
            raise self._not_found(id_, field)
        return response

    async def delete(self, id_: str, field: str) -> None:
        if not await self._call("delete", self._name(id_, field)):
            raise self._not_found(id_, field)

    async def _save(self, *record: str | bytes) -> Literal["stored", "no_room", "unavailable"]:
        if time.monotonic() < self._paused_until:
            return "unavailable"
        try:
            async with asyncio.timeout(SAVE_SECONDS):
                kept = await self._call("save", *record, self._idle, self._max_bytes)
                return "stored" if kept else "no_room"
        except TimeoutError:
            self._paused_until = time.monotonic() + PAUSE_SECONDS
            self._note_failure(f"It did not answer for {SAVE_SECONDS:g} s.")
        except UnavailableError:
            pass
        return "unavailable"

    def _name(self, id_: str, field: str) -> str:
        if not _ID.fullmatch(id_):
            raise self._not_found(id_, field)
        return stored_name(id_)

    def _not_found(self, id_: str, field: str) -> NotFoundError:
        return NotFoundError(
            f"There is no response {quote(id_)}. It was not stored, was deleted, went unused for "
            f"{self._idle:g} s, made room for newer ones, or was lost when the store restarted. "
            "Send the whole conversation in input.",
            field,
        )

    async def _call(self, method: str, *arguments: object) -> Any:
        try:
            result = await self._table(method, *arguments)
        except UnavailableError as error:
            self._note_failure(str(error))
            raise UnavailableError(
                "The store of responses is out of reach. Try again shortly, or send the whole "
                "conversation in input."
            ) from None
        self._failing = False
        return result

    def _note_failure(self, cause: str) -> None:
        if not self._failing:
            logger.warning("Responses are not stored until their store answers. %s", cause)
        self._failing = True
