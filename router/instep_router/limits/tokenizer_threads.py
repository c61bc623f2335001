"""Threads for tokenizing, in lanes by size, so that large work never holds up small."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from instep_core.errors import OverloadedError

T = TypeVar("T")

# Sizes are in characters or token ids. Tiny work is done sooner than a thread would wake.
INLINE_SIZE = 2048
SMALL_SIZE = 32 * 1024
_MEDIUM_SIZE = 512 * 1024
_LARGEST_BACKLOG_SIZE = 32 * 1024 * 1024


class _Lane:
    def __init__(self, name: str, largest_size: float, threads: int) -> None:
        self.largest_size = largest_size
        self._threads = ThreadPoolExecutor(threads, f"instep-tokenizer-{name}")
        self._free = asyncio.Semaphore(threads)
        self._backlog_size = 0

    async def run(self, size: int, work: Callable[[], T]) -> T:
        if self._backlog_size > _LARGEST_BACKLOG_SIZE:
            raise OverloadedError(
                f"{self._backlog_size} characters are waiting for the tokenizer; the limit is "
                f"{_LARGEST_BACKLOG_SIZE}. Try again shortly."
            )
        self._backlog_size += size
        try:
            # Work waits here, since the executor's queue would keep it after its caller has gone.
            await self._free.acquire()
            running = asyncio.get_running_loop().run_in_executor(self._threads, work)
            running.add_done_callback(self._finish)
            return await asyncio.shield(running)
        finally:
            self._backlog_size -= size

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _finish(self, running: asyncio.Future[T]) -> None:
        self._free.release()
        if not running.cancelled():
            running.exception()  # If its caller has gone, asyncio would log it.


class TokenizerThreads:
    """Runs work inline, or on the thread pool (lane) for its size."""

    def __init__(self) -> None:
        # One large text can take most of a gigabyte, so they go one at a time.
        self._lanes = (
            _Lane("small", SMALL_SIZE, 2),
            _Lane("medium", _MEDIUM_SIZE, 2),
            _Lane("large", math.inf, 1),
        )

    async def run(self, size: int, work: Callable[[], T]) -> T:
        if size <= INLINE_SIZE:
            return work()
        return await next(lane for lane in self._lanes if size <= lane.largest_size).run(size, work)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
