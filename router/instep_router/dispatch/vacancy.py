"""Holds new requests while the only worker makes room for its successor."""

import asyncio
import contextlib
from collections.abc import Iterator

from instep_core.errors import OverloadedError
from instep_core.messages import WorkerInfo
from instep_core.runtime.timers import Countdown


class Vacancy:
    """The time between the last worker's drain and the next one's start, if that was planned."""

    def __init__(self, changed: asyncio.Event, max_waiting: int) -> None:
        self.predecessor: WorkerInfo | None = None
        """Set while it is open. The successor's limits will be much the same."""
        self._changed = changed
        self._max_waiting = max_waiting
        self._waiting = 0
        self._closed: asyncio.Event | None = None
        self._deadline: Countdown | None = None

    @contextlib.contextmanager
    def opened(self, predecessor: WorkerInfo, seconds: float) -> Iterator[None]:
        """Stays open until `close`, and for at most `seconds` after the block."""
        self.close()
        self.predecessor = predecessor
        closed = self._closed = asyncio.Event()
        try:
            yield
        finally:
            if not closed.is_set():
                self._deadline = Countdown(seconds, self.close)

    def close(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        if self._closed:
            self._closed.set()
            self._changed.set()
            self._changed.clear()
        self.predecessor = self._closed = self._deadline = None

    async def wait(self) -> None:
        while self._closed:
            if self._waiting >= self._max_waiting:
                raise OverloadedError(
                    f"{self._waiting} requests wait for a worker that is starting, which is the "
                    "limit. Try again shortly."
                )
            self._waiting += 1
            try:
                await self._closed.wait()
            finally:
                self._waiting -= 1
