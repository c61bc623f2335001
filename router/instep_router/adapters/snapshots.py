"""A router's own copies of adapters' content, from which it answers workers.

A request holds its adapter's copy until it ends. So it can move to any worker and finish on the
same weights, whatever has become of the name, the source and the shared store.
"""

import asyncio
import mmap
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container

import numpy as np

from instep_core.errors import OverloadedError, UnavailableError
from instep_core.messages import AdapterContent
from instep_core.peers import BlockData

MAX_IDLE = 256
"""Each copy is an open file."""
_MAX_COPYING = 4

Chunks = Callable[[], AsyncIterator[bytes]]


class Snapshots:
    """Copies by digest, each a mapped temporary file with no name, which cannot outlive us.

    One that nobody holds stays while the registry names it and there is room.
    """

    def __init__(self, max_bytes: int, registered: Callable[[], Container[str]]) -> None:
        self._max_bytes = max_bytes
        self._registered = registered
        self._copies: dict[str, BlockData] = {}
        """The most recently used last."""
        self._copying: dict[str, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(_MAX_COPYING)
        self._holders = Counter[str]()
        self.bytes = 0
        """Those of copies that are being made too."""

    def __contains__(self, digest: str) -> bool:
        return digest in self._copies

    def __getitem__(self, digest: str) -> BlockData:
        return self._copies[digest]

    async def acquire(self, digest: str, size: int, chunks: Chunks) -> None:
        """Holds the copy until `release`. If there is none yet, it is made from `chunks`."""
        self.retain(digest)
        try:
            if digest not in self._copies:
                if digest not in self._copying:
                    self._reserve(size)
                    self._copying[digest] = asyncio.create_task(self._copy(digest, size, chunks))
                # Others may wait for it too.
                await asyncio.shield(self._copying[digest])
            self._copies[digest] = self._copies.pop(digest)
        except BaseException:
            self.release(digest)
            raise

    def retain(self, digest: str) -> None:
        """Holds once more what the caller holds already."""
        self._holders[digest] += 1

    def release(self, digest: str) -> None:
        self._holders[digest] -= 1
        if not self._holders[digest]:
            del self._holders[digest]
            self.sweep()

    def content(self, digest: str) -> AdapterContent:
        if (copy := self._copies.get(digest)) is None:  # Its request has ended since.
            return AdapterContent(digest, error=UnavailableError("The adapter was unloaded."))
        return AdapterContent(digest, copy)

    def sweep(self) -> None:
        registered, idle = self._registered(), self._idle()
        surplus = set(idle[:-MAX_IDLE])
        for digest in idle:
            if digest in surplus or digest not in registered:
                self._drop(digest)

    async def close(self) -> None:
        copying = list(self._copying.values())
        for task in copying:
            task.cancel()
        await asyncio.gather(*copying, return_exceptions=True)
        for digest in list(self._copies):
            self._drop(digest)

    def _idle(self) -> list[str]:
        return [digest for digest in self._copies if digest not in self._holders]

    def _drop(self, digest: str) -> None:
        self.bytes -= len(self._copies.pop(digest))

    def _reserve(self, size: int) -> None:
        for digest in self._idle():
            if self.bytes + size > self._max_bytes:
                self._drop(digest)
        if self.bytes + size > self._max_bytes:
            raise OverloadedError(
                f"The adapters of running requests take {self.bytes} bytes, and this one's {size} "
                f"would pass --lora-store-size, which is {self._max_bytes}. Try again shortly."
            )
        self.bytes += size

    async def _copy(self, digest: str, size: int, chunks: Chunks) -> None:
        try:
            async with self._turns:
                with tempfile.TemporaryFile() as file:
                    async for chunk in chunks():
                        await asyncio.to_thread(file.write, chunk)
                    file.flush()
                    mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            self._copies[digest] = np.frombuffer(mapped, np.uint8)
        except OSError as error:
            raise UnavailableError(
                f"The router cannot keep its copy of the adapter: {error.strerror}. Free some "
                "space, or set TMPDIR to another disk."
            ) from None
        finally:
            del self._copying[digest]
            if digest not in self._copies:
                self.bytes -= size
            self.sweep()
