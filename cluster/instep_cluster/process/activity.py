"""Tells a slow load from a hung one, by whether the process still moves any data."""

import contextlib
from collections.abc import Callable

import psutil

# Heartbeats and logs move less than this in an hour. A download or a load does in seconds.
STEP_BYTES = 16 * 2**20


def moved_bytes() -> tuple[int, int]:
    """This process's resident memory, and what it has read from and written to storage."""
    process, stored = psutil.Process(), 0
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # Not every system counts it.
        counters = process.io_counters()
        stored = counters.read_bytes + counters.write_bytes
    return process.memory_info().rss, stored


class Activity:
    """Times how long the process has moved no data. It must be read regularly."""

    def __init__(
        self, clock: Callable[[], float], measure: Callable[[], tuple[int, int]] = moved_bytes
    ) -> None:
        self._clock = clock
        self._measure = measure
        self._marks, self._since = measure(), clock()

    def idle_seconds(self) -> float:
        now, sizes = self._clock(), self._measure()
        pairs = zip(sizes, self._marks, strict=True)
        if any(abs(size - mark) >= STEP_BYTES for size, mark in pairs):
            self._marks, self._since = sizes, now
        return now - self._since
