"""Activations that are computed when they are first read.

The reader can then ask for 16 bits, or do the work within its own kernel. Neither changes a bit.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from instep_kernels.gpu.kernels.pointwise import pointwise


class Deferred(ABC):
    """A lazy activation: a function of `x` and other finished tensors, with the shape of `x`."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.results: dict[torch.dtype, Tensor] = {}

    @abstractmethod
    def write(self, out: Tensor) -> None:
        """`out` is contiguous, and of any float type."""


def tensor(act: Tensor | Deferred, dtype: torch.dtype = torch.float32) -> Tensor:
    """Its rows may lie apart, but its columns are adjacent."""
    if isinstance(act, Tensor):
        return act if act.dtype == dtype else tensor(Pointwise(act), dtype)
    if dtype not in act.results:
        out = act.x.new_empty(act.x.shape, dtype=dtype)
        act.write(out)
        act.results[dtype] = out
    return act.results[dtype]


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
        super().__init__(x)
        for other in (times, plus):
            if isinstance(other, Tensor) and other.shape != x.shape:
                raise ValueError(f"Cannot pair shapes {list(x.shape)} and {list(other.shape)}.")
        self._activation, self._times, self.plus, self._limits = activation, times, plus, limits

    def write(self, out: Tensor) -> None:
        pointwise(out, self.x, self._activation, self._times, self.plus, self._limits)


class Sum(Pointwise):
    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__(a, plus=b)
