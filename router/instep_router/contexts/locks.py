"""Lets one call at a time hold a context."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from instep_router.contexts.store import BusyError, Store

MAX_WAITERS = 64


@dataclass(slots=True)
class _Queue:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    members: int = 0


class Locks:
    """A lock for each context, across all routers.

    This router's calls queue in order of arrival, and the first takes the store's lease.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queues: dict[str, _Queue] = {}

    @asynccontextmanager
    async def hold(self, name: str, wait_seconds: float) -> AsyncIterator[bytes | None]:
        """Yields the stored context, if there is one."""
        deadline = asyncio.get_running_loop().time() + wait_seconds
        queue = self._queues.setdefault(name, _Queue())
        if queue.members > MAX_WAITERS:
            raise BusyError.of(name)
        queue.members += 1
        try:
            try:
                async with asyncio.timeout_at(deadline):
                    await queue.lock.acquire()
            except TimeoutError:
                raise BusyError.of(name) from None
            try:
                async with self._store.lease(name, deadline) as data:
                    yield data
            finally:
                queue.lock.release()
        finally:
            queue.members -= 1
            if not queue.members:
                del self._queues[name]
