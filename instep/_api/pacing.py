"""Feeds many requests to a router as fast as it admits them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from instep_core.errors import OverloadedError

T = TypeVar("T")

MAX_AT_ONCE = 256


class Pacer:
    """A refusal takes one place away and an answer gives one back, so retries stay few."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(MAX_AT_ONCE)
        self._withheld = 0

    async def run(self, send: Callable[[], Awaitable[T]]) -> T:
        while True:
            await self._places.acquire()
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
                    self._places.release()
