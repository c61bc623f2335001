"""Has the system provide a CPU cache's next pages before a load needs them."""

import ctypes
import mmap
import sys
import time
from collections.abc import Callable

from instep_core.peers import BlockData
from instep_workers.kv_cache.pool import Pool
from instep_workers.kv_transfer.lanes import Lane

MOST_BYTES = 256 * 2**20
_CHUNK_BYTES = 2 * 2**20
_PAUSE_SECONDS = 0.25
_MADV_POPULATE_WRITE = 23


class Prefaulter:
    """A bounded run of resident memory, kept ahead of the pages that were ever allocated.

    The first touch of a page can cost many times the copy that fills it, above all in a virtual
    machine. No byte is changed, so a step may take a page at any moment.
    """

    def __init__(
        self, rows: BlockData, pool: Pool, pages: int, is_busy: Callable[[], bool]
    ) -> None:
        """`rows` has one for each page of `pool`. The first run of `pages` is made at once."""
        self._memory, self._page_bytes = rows.reshape(-1), rows.shape[1]
        self._pool, self._is_busy = pool, is_busy
        self._ahead = min(pages * self._page_bytes, MOST_BYTES)
        self._resident = 0
        self._paused_until = 0.0
        self._lane = Lane("kv-prefault", 1)
        self._fill()

    def top_up(self) -> None:
        """Replaces what has been used of the run, on a thread that stops when a job comes."""
        if self._next_chunk():
            self._lane.remove(self)
            self._lane.add(self, self._fill)

    def pause(self) -> None:
        """Leaves the cores to a peer that is fetching pages. Safe from any thread."""
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _next_chunk(self) -> range | None:
        used = self._pool.touched * self._page_bytes
        start, end = max(self._resident, used), min(used + self._ahead, len(self._memory))
        if start >= end or self._is_busy():
            return None
        return range(start, min(start + _CHUNK_BYTES, end))

    def _fill(self) -> None:
        while chunk := self._next_chunk():
            if (left := self._paused_until - time.monotonic()) > 0:
                time.sleep(left)
                continue
            if not populate(self._memory[chunk.start : chunk.stop]):
                self._ahead = 0
            self._resident = chunk.stop


def populate(memory: BlockData) -> bool:
    """Makes it resident and writable. False where that cannot be asked, as before Linux 5.14."""
    if sys.platform != "linux":
        return False
    lead = memory.ctypes.data % mmap.PAGESIZE
    start, size = ctypes.c_void_p(memory.ctypes.data - lead), ctypes.c_size_t(lead + len(memory))
    # Unlike `mmap.madvise`, this lets go of the interpreter's lock.
    return not ctypes.CDLL(None).madvise(start, size, _MADV_POPULATE_WRITE)
