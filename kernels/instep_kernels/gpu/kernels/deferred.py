"""Activations that are computed when they are first read.

The reader can then ask for 16 bits, or do the work within its own kernel. Neither changes a bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from instep_kernels.gpu.kernels.pointwise import pointwise


class Deferred(ABC):
    """A lazy activation: a function of finished tensors."""

    def __init__(self, rows: int, width: int) -> None:
        self.shape = torch.Size((rows, width))
        self.results: dict[torch.dtype, Tensor] = {}

    @abstractmethod
    def compute(self, dtype: torch.dtype) -> Tensor:
        """In any float type."""


def tensor(act: Tensor | Deferred, dtype: torch.dtype = torch.float32) -> Tensor:
    """Its rows may lie apart, but its columns are adjacent."""
    if isinstance(act, Tensor):
        return act if act.dtype == dtype else tensor(Pointwise(act), dtype)
    if dtype not in act.results:
        act.results[dtype] = act.compute(dtype)
    return act.results[dtype]


class Lazy(Deferred):
    """The result of a kernel that can write any float type."""

    def __init__(self, rows: int, width: int, compute: Callable[[torch.dtype], Tensor]) -> None:
        super().__init__(rows, width)
        self._compute = compute

    def compute(self, dtype: torch.dtype) -> Tensor:
        return self._compute(dtype)


class Shards(Deferred):
    """Equal runs of columns as an all-gather leaves them: contiguous, [shard, row, column].

    A matmul and a residual sum read them where they lie.
    """

    def __init__(self, shards: Tensor) -> None:
        count, rows, width = shards.shape
        super().__init__(rows, count * width)
        self.shards = shards

    def compute(self, dtype: torch.dtype) -> Tensor:
        return tensor(self.shards.transpose(0, 1).contiguous().view(self.shape), dtype)


class Pointwise(Deferred):
    def __init__(
        self,
        x: Tensor,
        activation: str = "identity",
        *,
        times: Tensor | float | None = None,
        plus: Tensor | None = None,
        limits: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(*x.shape)
        for other in (times, plus):
            if isinstance(other, Tensor):
                _check_pair(x, other)
        self._operands = x, activation, times, plus, limits

    def compute(self, dtype: torch.dtype) -> Tensor:
        out = self._operands[0].new_empty(self.shape, dtype=dtype)
        pointwise(out, *self._operands)
        return out


class Sum(Deferred):
    """Usually of a residual and a branch. The norm that follows computes it on the way."""

    def __init__(self, x: Tensor, plus: Tensor | Deferred) -> None:
        super().__init__(*x.shape)
        _check_pair(x, plus)
        in_place = isinstance(plus, Shards) and plus.shards.dtype == torch.float32
        self.x, self.plus = x, plus if in_place else tensor(plus)

    def compute(self, dtype: torch.dtype) -> Tensor:
        return tensor(Pointwise(self.x, plus=tensor(self.plus)), dtype)


def _check_pair(x: Tensor, other: Tensor | Deferred) -> None:
    if other.shape != x.shape:
        raise ValueError(f"Cannot pair shapes {list(x.shape)} and {list(other.shape)}.")
