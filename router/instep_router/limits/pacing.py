"""Spreads bursts of work over many iterations of the event loop, so that streams keep flowing.

The loop runs everything that is ready before it reads another token. A thousand requests that
arrive together would otherwise all be parsed first.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

SMALL_BODY_BYTES = 64 * 1024
_MEDIUM_BODY_BYTES = 512 * 1024
_LONGEST_REST_SECONDS = 0.1


class PerLoop(Generic[T]):
    """One value for each event loop. A router has a loop to itself, which both frontends share."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._local = threading.local()

    def get(self) -> T:
        loop, local = asyncio.get_running_loop(), self._local
        if getattr(local, "loop", None) is not loop:
            local.loop, local.value = loop, self._make()
        value: T = local.value
        return value


class Pacer:
    """A rate limit of `count` callers for each iteration of the loop, first come first served."""

    def __init__(self, count: int) -> None:
        self._places = PerLoop(lambda: asyncio.Semaphore(count))

    async def wait(self) -> None:
        places = self._places.get()
        await places.acquire()
        asyncio.get_running_loop().call_soon(places.release)


STARTS = Pacer(8)
ENDINGS = Pacer(16)
_PIECES = Pacer(2)
_MEDIUM_BODIES = PerLoop(asyncio.Lock)
_LARGE_BODIES = PerLoop(asyncio.Lock)


async def between_pieces() -> None:
    """Call it after every few milliseconds of a long task."""
    await asyncio.sleep(0)
    await _PIECES.wait()


@contextlib.asynccontextmanager
async def parsing(size: int) -> AsyncIterator[None]:
    """For a body of `size` bytes. Parsers hold the GIL, so a thread would not help.

    Bodies of similar size take turns, and the loop rests after each for as long as it took.
    """
    if size <= SMALL_BODY_BYTES:
        yield
        return
    loop = asyncio.get_running_loop()
    lock = (_MEDIUM_BODIES if size <= _MEDIUM_BODY_BYTES else _LARGE_BODIES).get()
    await lock.acquire()
    began = loop.time()
    try:
        yield
    finally:
        # Measured in the next iteration, to include what the caller first does with the body.
        loop.call_soon(lambda: loop.call_later(_rest_seconds(began), lock.release))


async def rest(began: float) -> None:
    """Leaves the loop to others, after holding it since `began` on its clock."""
    await asyncio.sleep(_rest_seconds(began))


def _rest_seconds(began: float) -> float:
    return min(asyncio.get_running_loop().time() - began, _LONGEST_REST_SECONDS)
