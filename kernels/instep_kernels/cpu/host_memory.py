"""Memory that the system provides only when it is first touched."""

import contextlib
import mmap
import sys
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 256 << 20
_CACHE_LINE = 64
# Python names the flag only from 3.13 on. Without it, Linux refuses a mapping larger than its RAM.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def untouched_bytes(size: int) -> NDArray[np.uint8]:
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE)
    if sys.platform == "linux":
        # Kernels stream through far more memory than the TLB covers with small pages.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)[:size]


class Arena:
    """A bump allocator for weights, so that small ones get huge pages too. It never frees."""

    def __init__(self, chunk_bytes: int = _CHUNK_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        self._chunks: list[NDArray[np.uint8]] = []
        self._free: NDArray[np.uint8] = np.zeros(0, np.uint8)

    @staticmethod
    def room_for(sizes: Iterable[int]) -> int:
        """The chunk that holds them all."""
        return sum(-(-size // _CACHE_LINE) * _CACHE_LINE for size in sizes)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            self._free = untouched_bytes(max(size, self._chunk_bytes))
            self._chunks.append(self._free)
        taken = self._free[:size]
        self._free = self._free[self.room_for([size]) :]
        return taken
