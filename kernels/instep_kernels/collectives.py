"""Moves columns between tensor-parallel ranks. No sum crosses ranks, so no bit depends on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class AllGather:
    """Puts together an activation whose columns are divided among ranks, in the ranks' order."""

    widths: tuple[int, ...]
    """How many columns each rank has of one run."""
    rank: int
    exchange: Callable[[Tensor], Tensor]
    """From equal [row, column] tensors, one on each rank, to all of them: [rank, row, column]."""
    runs: int = 1
    """The whole is this many runs side by side, and every rank has its columns of each."""

    @property
    def width(self) -> int:
        """Of the whole."""
        return self.runs * sum(self.widths)

    @property
    def own_width(self) -> int:
        """This rank's columns of one run."""
        return self.widths[self.rank]

    @property
    def even(self) -> bool:
        """Whether `exchange` needs no padding, and its result has the whole's order of columns."""
        return self.runs == 1 and min(self.widths) == max(self.widths)

    def join(self, own: Tensor) -> Tensor:
        """The whole as one contiguous tensor."""
        rows, runs, widest = len(own), self.runs, max(self.widths)
        sent = own
        if self.own_width < widest:
            sent = own.new_empty(rows, runs * widest)
            source = _array(own).reshape(rows, runs, self.own_width)
            _array(sent).reshape(rows, runs, widest)[..., : self.own_width] = source
        shards = _array(self.exchange(sent)).reshape(len(self.widths), rows, runs, widest)
        whole = own.new_empty(rows, self.width)
        places, first = _array(whole).reshape(rows, runs, sum(self.widths)), 0
        if min(self.widths) == widest:
            by_rank = places.reshape(rows, runs, len(self.widths), widest)
            by_rank[:] = shards.swapaxes(0, 1).swapaxes(1, 2)
            return whole
        for shard, width in zip(shards, self.widths, strict=True):
            places[..., first : first + width] = shard[..., :width]
            first += width
        return whole


def overlay(shards: Tensor) -> Tensor:
    """Merges float32 [rank, row, column] in which at most one rank's value is not +0.

    It adds their bits as integers, since adding floats would turn -0 into +0.
    """
    bits = shards.view(torch.int32)
    if bits.is_cpu:
        return torch.from_numpy(bits.numpy().sum(0, dtype="int32")).view(torch.float32)
    return bits.sum(0, dtype=torch.int32).view(torch.float32)


def _array(x: Tensor) -> Any:
    """On a CPU torch would wake threads of its own, which then spin on the kernels' cores."""
    return x.numpy() if x.is_cpu and x.dtype == torch.float32 else x
