"""Reads and writes large blocks past the system's page cache, where the file system allows it.

Filling the page cache takes far more processor time than the write itself, from the cores that run
the model, and would keep in memory a second copy of what is on disk so that it need not be.
"""

import errno
import fcntl
import mmap
import os
from collections.abc import Callable
from io import FileIO

from instep_core.peers import BlockData
from instep_workers.kv_stores.buffers import LARGE_BYTES, block_buffer

DIRECT_BYTES = LARGE_BYTES
"""For a smaller block, waiting for the disk costs more than the page cache does."""

_ALIGNMENT = mmap.PAGESIZE
_DIRECT: int = getattr(os, "O_DIRECT", 0)


def write_block(file: FileIO, data: BlockData) -> None:
    """Writes a block to an empty file."""
    _move(file, data, lambda view: os.write(file.fileno(), view))


def read_block(file: FileIO, size: int) -> BlockData:
    """Reads from the file's start. The block is shorter than `size` if the file is."""
    data = block_buffer(min(size, os.fstat(file.fileno()).st_size))
    return data[: _move(file, data, lambda view: os.readv(file.fileno(), [view]))]


def _move(file: FileIO, data: BlockData, call: Callable[[memoryview], int]) -> int:
    """Whole pages go directly, and the rest as usual. Returns how many bytes were moved."""
    view, done = data.data, 0
    if _DIRECT and len(data) >= DIRECT_BYTES and not data.ctypes.data % _ALIGNMENT:
        flags = fcntl.fcntl(file, fcntl.F_GETFL)
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, flags | _DIRECT)
            done = call(view[: len(data) - len(data) % _ALIGNMENT])
        except OSError as error:
            if error.errno != errno.EINVAL:  # No direct I/O on this file system.
                raise
        finally:
            fcntl.fcntl(file, fcntl.F_SETFL, flags)
    while done < len(data) and (count := call(view[done:])):
        done += count
    return done
