"""Host memory for blocks, used again once a block is dropped.

The allocator would give so large a buffer back to the system, and the first touch of the next one
costs several times the copy that fills it.
"""

import mmap
import weakref
from collections import deque

import numpy as np

from instep_core.peers import BlockData

LARGE_BYTES = 2**18
"""From this size a buffer is aligned for direct I/O, and is used again."""
SPARE_BYTES = 96 * 2**20
"""The most that is kept unused: what a peer fetches at once, and some more."""

# No lock, since a finalizer may run inside any other code. Each call on a deque is atomic.
_spare: deque[BlockData] = deque()


def block_buffer(size: int) -> BlockData:
    """It holds whatever was there before, so the caller writes every byte that it passes on."""
    if size < LARGE_BYTES:
        return np.empty(size, np.uint8)
    memory = _take(size + mmap.PAGESIZE)
    # Through a memoryview, so that every slice of the block keeps the block itself alive.
    block = np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % mmap.PAGESIZE)
    weakref.finalize(block, _give_back, memory).atexit = False
    return block


def _take(size: int) -> BlockData:
    for _ in range(len(_spare)):
        try:
            memory = _spare.pop()
        except IndexError:
            break
        if len(memory) == size:
            return memory
        _spare.appendleft(memory)
    return np.empty(size, np.uint8)


def _give_back(memory: BlockData) -> None:
    _spare.append(memory)
    while sum(map(len, _spare.copy())) > SPARE_BYTES:
        try:
            _spare.popleft()
        except IndexError:
            break
