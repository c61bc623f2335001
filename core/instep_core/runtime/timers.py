"""Clocks and timeouts that leave out the time for which this process was paused.

The monotonic clock runs on through Ctrl-Z, `docker pause` or a virtual machine's migration. A
watcher that trusted it would wake, find all of its peers overdue, and give them up.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncIterator, Callable

TICKS = 10
"""How many sleeps make up one countdown. A pause of any length uses up at most one."""


class AwakeClock:
    """A thread-safe monotonic clock that skips pauses. It must be read regularly.

    A gap between two readings counts for at most `longest_gap`, since a longer one was a pause.
    """

    def __init__(self, longest_gap: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._longest_gap = longest_gap
        self._clock = clock
        self._lock = threading.Lock()
        self._last = clock()
        self._paused = 0.0

    def __call__(self) -> float:
        with self._lock:
            now = self._clock()
            self._paused += max(now - self._last - self._longest_gap, 0.0)
            self._last = now
            return now - self._paused


class Countdown:
    """Like the running loop's `call_later`, but it counts the delay in ticks."""

    def __init__(self, seconds: float, callback: Callable[..., object], *args: object) -> None:
        self._loop = asyncio.get_running_loop()
        self._tick_seconds = seconds / TICKS
        self._callback, self._args = callback, args
        self._next: asyncio.TimerHandle | None = None
        if math.isfinite(seconds):
            self._tick(TICKS if seconds > 0 else 1)

    def cancel(self) -> None:
        if self._next:
            self._next.cancel()
            self._next = None

    def _tick(self, left: int) -> None:
        if left:
            self._next = self._loop.call_later(self._tick_seconds, self._tick, left - 1)
        else:
            self._next = None
            self._callback(*self._args)


@contextlib.asynccontextmanager
async def awake_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, for waiting on another process."""
    async with asyncio.timeout(None) as limit:
        countdown = Countdown(seconds, limit.reschedule, 0)
        try:
            yield
        finally:
            countdown.cancel()


async def awake_sleep(seconds: float) -> None:
    for _ in range(TICKS):
        await asyncio.sleep(seconds / TICKS)
