"""Gathers blocks from the caches of a worker's ranks, and scatters blocks to them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from instep_core.peers import BlockData
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.device import Gpu
from instep_workers.kv_transfer.blanking import Blanker
from instep_workers.kv_transfer.blocks import STATE, BlockFormat
from instep_workers.kv_transfer.strips import RankStrips, Strip
from instep_workers.kv_transfer.tasks import Rows

HostRows = Sequence[BlockData]
"""Some of one rank's pages or slots, in host memory."""
Fill = Callable[[HostRows], None]


class RankMemory(Protocol):
    """One rank's pages and slots. Safe from any thread.

    Each call starts its work, and returns a function that waits for it.
    """

    def settle(self) -> Callable[[], object]:
        """The wait ends once all steps that have been started have run on this rank."""

    def read(self, slots: bool, numbers: Sequence[int]) -> Callable[[], HostRows]: ...

    def write(self, slots: bool, numbers: Sequence[int], fill: Fill) -> Callable[[], object]: ...


class LocalMemory(RankMemory):
    """The `RankMemory` of this process. On a CPU it is read and written in place."""

    def __init__(self, memory: CacheMemory, gpu: Gpu | None) -> None:
        self._tensors, self._gpu = (memory.pages, memory.states), gpu

    @property
    def row_bytes(self) -> tuple[int, int]:
        """The sizes of a page and of a slot."""
        return self._tensors[0].shape[1], self._tensors[1].shape[1]

    @property
    def host_pages(self) -> BlockData | None:
        """A row for each page, or None on a GPU."""
        return None if self._gpu else self._tensors[0].numpy()

    def settle(self) -> Callable[[], object]:
        return self._gpu.wait_for_started if self._gpu else lambda: None

    def read(self, slots: bool, numbers: Sequence[int]) -> Callable[[], HostRows]:
        tensor = self._tensors[slots]
        if gpu := self._gpu:
            return lambda: list(gpu.read_rows(tensor, numbers))
        array = tensor.numpy()
        return lambda: [array[number] for number in numbers]

    def write(self, slots: bool, numbers: Sequence[int], fill: Fill) -> Callable[[], object]:
        if gpu := self._gpu:
            tensor = self._tensors[slots]
            return lambda: gpu.write_rows(tensor, numbers, lambda rows: fill(list(rows)))
        return lambda: fill(self.read(slots, numbers)())


class BlockMemory:
    """A worker's cache as blocks, whatever its layout of ranks. Safe from any thread."""

    def __init__(
        self,
        block_format: BlockFormat,
        ranks: Sequence[RankMemory],
        strips: Sequence[RankStrips],
        host_pages: BlockData | None = None,
    ) -> None:
        self.format = block_format
        self.host_pages = host_pages
        """The first rank's pages, if it runs on a CPU."""
        self._blanker = Blanker(block_format)
        self._ranks = list(zip(ranks, strips, strict=True))

    def record_bytes(self, part: int) -> int:
        """The size of one page of a part, or of a snapshot."""
        return self.format.state_bytes if part == STATE else self.format.parts[part].page_bytes

    def settle(self) -> None:
        """Waits for the steps that have been started. A copy does not wait for them by itself."""
        for wait in [rank.settle() for rank, _ in self._ranks]:
            wait()

    def gather(self, rows: Rows, payload: BlockData) -> None:
        reads, seen = [], set()
        for rank, strips in self._holders(rows):
            # Ranks that repeat a key head hold the same bytes, and one of them is enough.
            if (places := tuple((strip.offset, strip.width) for strip in strips)) not in seen:
                seen.add(places)
                reads.append((strips, rank.read(rows.part == STATE, _flat(rows))))
        for strips, wait in reads:
            for own, theirs in _pairs(strips, rows, wait(), payload):
                theirs[...] = own
        self._blanker.blank(payload, rows.part, rows.end)

    def scatter(self, rows: Rows, payload: BlockData) -> None:
        def filler(strips: list[Strip]) -> Fill:
            def fill(held: HostRows) -> None:
                for own, theirs in _pairs(strips, rows, held, payload):
                    own[...] = theirs

            return fill

        slots, numbers = rows.part == STATE, _flat(rows)
        waits = [rank.write(slots, numbers, filler(strips)) for rank, strips in self._holders(rows)]
        for wait in waits:
            wait()

    def _holders(self, rows: Rows) -> list[tuple[RankMemory, list[Strip]]]:
        return [(rank, strips[rows.part]) for rank, strips in self._ranks if rows.part in strips]


def _flat(rows: Rows) -> list[int]:
    return [number for page in rows.numbers for number in page]


def _pairs(
    strips: Sequence[Strip], rows: Rows, held: HostRows, payload: BlockData
) -> Iterator[tuple[BlockData, BlockData]]:
    """Views of the same bytes in a rank's rows and in the block."""
    columns = len(rows.numbers[0])
    for index, record in enumerate(payload.reshape(len(rows.numbers), -1)):
        for strip in strips:
            own, shape = held[index * columns + strip.column], (strip.rows, strip.width)
            yield (
                np.ndarray(shape, np.uint8, own, strip.own_offset, (strip.own_stride, 1)),
                np.ndarray(shape, np.uint8, record, strip.offset, (strip.stride, 1)),
            )
