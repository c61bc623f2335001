"""Feeds many requests to a router as fast as it admits them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from instep_core.errors import OverloadedError

T = TypeVar("T")

MAX_AT_ONCE = 256


class AdaptiveLimiter:
    """A concurrency limit that falls by one at each refusal, and rises by one at each answer."""

    def __init__(self) -> None:
        self._permits = asyncio.Semaphore(MAX_AT_ONCE)
        self._withheld = 0

    async def run(self, send: Callable[[], Awaitable[T]]) -> T:
        while True:
            await self._permits.acquire()
            freed = 1
            try:
                result = await send()
                freed += min(self._withheld, 1)
                return result
            except OverloadedError as error:
                if self._withheld < MAX_AT_ONCE - 1:
                    freed = 0
                else:
                    # None of ours is running, so the queue is full of other callers' work.
                    await asyncio.sleep(error.retry_after)
            finally:
                self._withheld += 1 - freed
                for _ in range(freed):
                    self._permits.release()
