"""Stored responses, in memory.

Like the table of contexts, this code is sent to Ray's head. So it imports only the standard
library, and its calls take and return only built-in types.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

CALLS_VERSION = 1
"""Raise it when a call or a record changes: routers of one version share a table."""

RECORD_BYTES = 512
"""What a record is counted as beyond its data, for its names and its place in the index."""


class _Record(NamedTuple):
    parent: str
    items: bytes
    response: bytes
    expiry: float = 0.0

    @property
    def size(self) -> int:
        return RECORD_BYTES + len(self.items) + len(self.response)


class ResponseTable:
    """The in-memory store of responses. When it is full, the one unused for longest goes.

    A record holds the items that its own request and answer added, and its parent's name. Using a
    record also uses its ancestors, after it, so none of them is dropped before it is.

    Each call brings its router's limits, with times in seconds.
    """

    def __init__(self, *, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._records: OrderedDict[str, _Record] = OrderedDict()  # Oldest use first.
        self.stored_bytes = 0

    def save(
        self, name: str, parent: str, items: bytes, response: bytes, idle: float, max_bytes: int
    ) -> bool:
        """Returns whether it was kept: it is not if its chain alone is over `max_bytes`."""
        record = _Record(parent, items, response)
        chain, _ = self._use(parent, idle)
        if record.size + sum(ancestor.size for ancestor in chain) > max_bytes:
            return False
        self.delete(name)
        while self.stored_bytes + record.size > max_bytes:
            self.delete(next(iter(self._records)))
        self._records[name] = record._replace(expiry=self._clock() + idle)
        self.stored_bytes += record.size
        self._use(name, idle)
        return True

    def history(self, name: str, idle: float) -> tuple[str, tuple[bytes, ...]]:
        """The name of the record that the chain lacks, or else its items, newest first."""
        chain, missing = self._use(name, idle)
        return missing, () if missing else tuple(record.items for record in chain)

    def response(self, name: str, idle: float) -> bytes | None:
        chain, _ = self._use(name, idle)
        return chain[0].response if chain else None

    def delete(self, name: str) -> bool:
        if (record := self._records.pop(name, None)) is None:
            return False
        self.stored_bytes -= record.size
        return record.expiry > self._clock()

    def expire(self) -> int:
        """Returns how many are left."""
        now = self._clock()
        while self._records and next(iter(self._records.values())).expiry <= now:
            self.delete(next(iter(self._records)))
        return len(self._records)

    def _use(self, name: str, idle: float) -> tuple[list[_Record], str]:
        """A record and its ancestors, up to the first that is missing, and that one's name."""
        expiry = self._clock() + idle
        if self.expire():
            # Routers may differ in `idle`, and records must expire in their order.
            expiry = max(expiry, next(reversed(self._records.values())).expiry)
        chain = []
        while record := self._records.pop(name, None):
            self._records[name] = record._replace(expiry=expiry)
            chain.append(record)
            name = record.parent
        return chain, name
