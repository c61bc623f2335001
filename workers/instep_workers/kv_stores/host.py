"""The tier in host memory."""

import math
import threading
from collections.abc import Sequence

from instep_core.kv_messages import Tier
from instep_core.peers import BlockData
from instep_workers.kv_stores.index import BlockIndex, Entry


class HostStore:
    """A `BlockStore` in this process's memory, which it takes only as it fills."""

    tier: Tier = "host"

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._index = BlockIndex(capacity_bytes)
        self._blocks: dict[bytes, BlockData] = {}
        self._changing = threading.RLock()

    @property
    def used_bytes(self) -> int:
        return self._index.used_bytes

    def has(self, key: bytes) -> bool:
        return self._index.has(key)

    def touch(self, keys: Sequence[bytes]) -> None:
        self._index.touch(keys)

    def take_changes(self) -> dict[int, bool]:
        return self._index.take_changes()

    def load(self, key: bytes) -> BlockData | None:
        return self._blocks.get(key)

    def save(
        self, key: bytes, data: BlockData, prefix_hash: int | None, since: float = math.inf
    ) -> None:
        if not self._index.could_hold(data.nbytes):
            return
        with self._changing:
            if self.has(key):
                self.touch([key])
                return
            while oldest := self._index.in_the_way(data.nbytes):
                self.discard(oldest)
            self._blocks[key] = data
            self._index.put(key, Entry(data.nbytes, prefix_hash))

    def discard(self, key: bytes) -> None:
        with self._changing:
            self._index.remove(key)
            self._blocks.pop(key, None)

    def clear(self) -> None:
        for key in self._index.oldest_first():
            self.discard(key)

    def close(self) -> None:
        self.clear()
