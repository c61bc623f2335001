"""The interface of a tier of the KV cache."""

import math
from collections.abc import Sequence
from typing import Protocol

from instep_core.kv_messages import Tier
from instep_core.peers import BlockData


class BlockStore(Protocol):
    """A bounded map from 32-byte keys to blocks. It evicts the least recently used.

    A block is opaque, and carries its own key and checksum, which the reader verifies. So a store
    may lose any block at any time, and may return a damaged one.

    The engine's thread calls `has`, `touch`, `take_changes` and `used_bytes` between steps, so they
    must never wait for a disk, nor for a lock that is held while one works. The others may block:
    `load` and `discard` on several threads at once, and `save` and `clear` on one more.
    """

    tier: Tier
    capacity_bytes: int

    @property
    def used_bytes(self) -> int: ...

    def has(self, key: bytes) -> bool:
        """Whether `load` is likely to find it."""

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks them as used, in this order. Unknown keys are ignored."""

    def take_changes(self) -> dict[int, bool]:
        """Whether some block has each prefix hash now, for those that changed since the last call.

        The first call has all that were found when the store was opened.
        """

    def load(self, key: bytes) -> BlockData | None:
        """The caller only reads it. An OSError counts as a miss too."""

    def save(
        self, key: bytes, data: BlockData, prefix_hash: int | None, since: float = math.inf
    ) -> None:
        """The store may keep `data` itself. An OSError counts as a failed save.

        `prefix_hash`, a signed 64-bit number, is what routers look for. Blocks may share one.
        `since` is when its job began, by `time.monotonic`. A shared store refuses the block if
        another worker has cleared the store since then.
        """

    def discard(self, key: bytes) -> None:
        """Removes a block that was found to be damaged."""

    def clear(self) -> None:
        """Removes every block."""

    def close(self) -> None: ...
