"""What a store knows of its blocks without reading them."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

# Bounds the index's memory, at about 300 bytes for each block.
MAX_BLOCKS = 2**19
# What a block takes beside its data, such as its place in the index.
_OVERHEAD_BYTES = 512


class Entry(NamedTuple):
    """One block."""

    size: int
    prefix_hash: int | None
    scope: bytes = b""
    """Which engine can use it, in a store that several share."""
    complete: bool = True
    """False while it is being written."""


class BlockIndex:
    """A store's entries, least recently used first, and the prefix hashes among them.

    Thread-safe. Its lock is never held for more than one entry.
    """

    def __init__(self, capacity_bytes: int, scope: bytes = b"", granule: int = 1) -> None:
        """Only prefix hashes of `scope` are listed. A block takes a whole number of `granule`s."""
        self._capacity_bytes = capacity_bytes
        self._scope = scope
        self._granule = granule
        self._lock = threading.Lock()
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._references: Counter[int] = Counter()
        self._changes: dict[int, bool] = {}
        self.used_bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: bytes) -> Entry | None:
        return self._entries.get(key)

    def has(self, key: bytes) -> bool:
        entry = self._entries.get(key)
        return entry is not None and entry.complete

    def oldest_first(self) -> list[bytes]:
        with self._lock:
            return list(self._entries)

    def put(self, key: bytes, entry: Entry) -> None:
        """Adds or replaces it, as the most recently used."""
        with self._lock:
            self._count(entry, 1)
            if old := self._entries.get(key):
                self._count(old, -1)
            self._entries[key] = entry
            self._entries.move_to_end(key)

    def remove(self, key: bytes) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._count(entry, -1)

    def touch(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            with self._lock:
                if key in self._entries:
                    self._entries.move_to_end(key)

    def could_hold(self, size: int) -> bool:
        return self._charge(size) <= self._capacity_bytes

    def oldest(self) -> bytes | None:
        with self._lock:
            return next(iter(self._entries), None)

    def in_the_way(self, size: int | None = None) -> bytes | None:
        """The next key to evict, if the store is over its bound or would be with one more block."""
        extra_bytes, extra_blocks = (0, 0) if size is None else (self._charge(size), 1)
        fits = self.used_bytes + extra_bytes <= self._capacity_bytes
        return None if fits and len(self) + extra_blocks <= MAX_BLOCKS else self.oldest()

    def take_changes(self) -> dict[int, bool]:
        with self._lock:
            changes, self._changes = self._changes, {}
        return changes

    def _charge(self, size: int) -> int:
        return -(-(size + _OVERHEAD_BYTES) // self._granule) * self._granule

    def _count(self, entry: Entry, sign: int) -> None:
        self.used_bytes += sign * self._charge(entry.size)
        if (name := entry.prefix_hash) is None or entry.scope != self._scope or not entry.complete:
            return
        was_listed = name in self._references
        self._references[name] += sign
        if not self._references[name]:
            del self._references[name]
        # Opposite changes cancel, which bounds them even if nobody takes them.
        if was_listed != (name in self._references) and self._changes.pop(name, None) is None:
            self._changes[name] = not was_listed
