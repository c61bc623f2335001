"""Where contexts are kept, and the store that keeps them in this process."""

import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol

from instep_core.errors import OverloadedError
from instep_router.config import RouterConfig
from instep_router.exchange import current_exchange


def stored_name(name: str) -> str:
    """Each key has names of its own. No name has a slash, so none can pass for another key's."""
    owner = current_exchange().caller.owner
    return f"{owner}/{name}" if owner else name


def shown_name(stored: str) -> str:
    return stored.rpartition("/")[2]


class Store(Protocol):
    def lease(self, name: str, deadline: float) -> AbstractAsyncContextManager[object]:
        """Keeps other routers from writing, or raises `BusyError` at the loop's `deadline`.

        One router holds or awaits at most one lease for each name.
        """

    async def load(self, name: str) -> bytes | None:
        """Counts as a use, which puts off the context's expiry."""

    async def save(self, name: str, data: bytes) -> None:
        """Needs the lease, as `delete` does. It happens whole or not at all."""

    async def delete(self, name: str) -> None: ...


def too_many_contexts(limit: int) -> OverloadedError:
    return OverloadedError(
        f"The server holds {limit} contexts, which is the limit. Delete one, wait for one to "
        "expire, or raise --max-contexts."
    )


class MemoryStore:
    """When full it refuses, rather than drop a context that somebody may still want."""

    def __init__(self, config: RouterConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._clock = clock
        # The time of the last use and the data, oldest use first.
        self._entries: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self.stored_bytes = 0

    def lease(self, name: str, deadline: float) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    async def load(self, name: str) -> bytes | None:
        self._expire()
        if name not in self._entries:
            return None
        data = self._entries[name][1]
        self._put(name, data)
        return data

    async def save(self, name: str, data: bytes) -> None:
        self._expire()
        old = self._entries.get(name)
        if old is None and len(self._entries) >= self._config.max_contexts:
            raise too_many_contexts(self._config.max_contexts)
        total = self.stored_bytes + len(data) - (len(old[1]) if old else 0)
        if total > self._config.context_memory:
            raise OverloadedError(
                f"Contexts would take {total} bytes; the limit is {self._config.context_memory}. "
                "Delete or truncate one, or raise --context-memory."
            )
        self._put(name, data)

    async def delete(self, name: str) -> None:
        self._drop(name)

    def _put(self, name: str, data: bytes) -> None:
        self._drop(name)
        self._entries[name] = (self._clock(), data)
        self.stored_bytes += len(data)

    def _drop(self, name: str) -> None:
        if old := self._entries.pop(name, None):
            self.stored_bytes -= len(old[1])

    def _expire(self) -> None:
        oldest_kept = self._clock() - self._config.context_idle_timeout
        while self._entries:
            name, (used, _) = next(iter(self._entries.items()))
            if used > oldest_kept:
                break
            self._drop(name)
