"""Contexts and their leases, in memory.

A cluster sends this code to Ray's head, which may have another version of instep. So it imports
only the standard library, and its calls take and return only built-in types.
"""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

CALLS_VERSION = 1
"""Raise it when a call changes: routers of one version share a table, also across upgrades."""

WriteOutcome = Literal["done", "lease lost", "too many", "no memory"]


def digest(data: bytes | None) -> str:
    """Tells whether a context has changed. SHA-1 is the one hash that Redis's scripts have."""
    return hashlib.sha1(data or b"", usedforsecurity=False).hexdigest()


class ContextTable:
    """The in-memory store of contexts and leases.

    When full it refuses, rather than drop a context that somebody may still want.

    The calls are those of `StoreBackend`. Each brings its router's limits, with times in seconds.
    """

    def __init__(self, *, restarted: bool = False, clock: Callable[[], float] = time.monotonic):
        self._restarted = restarted
        self._clock = clock
        self._started = clock()
        # The time of expiry and the data, oldest use first.
        self._contexts: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        # The time of expiry and the owner, oldest renewal first.
        self._leases: OrderedDict[str, tuple[float, str]] = OrderedDict()
        self.stored_bytes = 0

    def take(self, name: str, owner: str, lease: float, idle: float) -> tuple[bool, bytes | None]:
        if self._holder(name) not in (None, owner):
            return False, None
        self._leases[name] = (self._clock() + lease, owner)
        self._leases.move_to_end(name)
        return True, self.load(name, idle)

    def renew(self, name: str, owner: str, unchanged: str, lease: float, idle: float) -> bool:
        if self._holder(name) != owner and digest(self._data(name)) != unchanged:
            return False
        return self.take(name, owner, lease, idle)[0]

    def release(self, name: str, owner: str) -> None:
        if self._holder(name) == owner:
            del self._leases[name]

    def load(self, name: str, idle: float) -> bytes | None:
        if (data := self._data(name)) is not None:
            self._put(name, data, idle)
        return data

    def save(
        self, name: str, owner: str, data: bytes, idle: float, max_contexts: int, max_bytes: int
    ) -> WriteOutcome:
        if self._holder(name) != owner:
            return "lease lost"
        old = self._data(name)
        if old is None and len(self._contexts) >= max_contexts:
            return "too many"
        growth = len(data) - len(old or b"")
        if growth > 0 and self.stored_bytes + growth > max_bytes:
            return "no memory"
        self._put(name, data, idle)
        return "done"

    def delete(self, name: str, owner: str) -> WriteOutcome:
        if self._holder(name) != owner:
            return "lease lost"
        self._drop(name)
        return "done"

    def history(self) -> tuple[float, bool]:
        """Its age, and whether it took the place of a table that was lost."""
        return self._clock() - self._started, self._restarted

    def expire(self) -> int:
        """Returns how many contexts and leases are left."""
        now = self._clock()
        while self._leases and next(iter(self._leases.values()))[0] <= now:
            self._leases.popitem(last=False)
        while self._contexts and next(iter(self._contexts.values()))[0] <= now:
            self._drop(next(iter(self._contexts)))
        return len(self._contexts) + len(self._leases)

    def _holder(self, name: str) -> str | None:
        expiry, owner = self._leases.get(name, (0.0, None))
        return owner if expiry > self._clock() else None

    def _data(self, name: str) -> bytes | None:
        self.expire()
        # One with a short idle time may wait behind another router's with a longer one.
        expiry, data = self._contexts.get(name, (0.0, None))
        if expiry > self._clock():
            return data
        self._drop(name)
        return None

    def _put(self, name: str, data: bytes, idle: float) -> None:
        self._drop(name)
        self._contexts[name] = (self._clock() + idle, data)
        self.stored_bytes += len(data)

    def _drop(self, name: str) -> None:
        if old := self._contexts.pop(name, None):
            self.stored_bytes -= len(old[1])
