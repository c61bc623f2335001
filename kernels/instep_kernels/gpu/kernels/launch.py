"""Declares and starts kernels. Every launch passes through here, so a test can see them all."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)
KERNELS: list[Any] = []
"""Those of the modules imported so far."""

# Triton would compile one kernel for 1, one for multiples of 16 and one for the rest, and each
# might add in its own order.
_VARYING = ("rows", "spans", "looks_ahead", "real_rows", "groups", "group", "turn")


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def start(self) -> None:
        if not INTERPRETED:
            self.kernel[self.grid](*self.arguments, **self.options)
            return
        # A GPU computes on padding without complaint.
        with np.errstate(all="ignore"):
            self.kernel[self.grid](*self.arguments, **self.options)


_starter: ContextVar[Callable[[Launch], None]] = ContextVar("starter", default=Launch.start)


def kernel(function: Callable[..., None]) -> Any:
    """Integers that change from step to step must have one of the names in `_VARYING`."""
    varying = [name for name in inspect.signature(function).parameters if name in _VARYING]
    KERNELS.append(triton.jit(function, do_not_specialize=varying))
    return KERNELS[-1]


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    *arguments: Any,
    warps: int = 4,
    stages: int = 3,
    **constants: Any,
) -> None:
    if all(grid):
        # Without contraction a formula rounds alike in every kernel that it is part of.
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        _starter.get()(Launch(kernel, grid, arguments, constants | options))


@contextmanager
def redirected(starter: Callable[[Launch], None]) -> Iterator[None]:
    """Hands this thread's launches to `starter` instead of starting them."""
    token = _starter.set(starter)
    try:
        yield
    finally:
        _starter.reset(token)


def tiles(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def rows_beside(columns: int) -> int:
    """How many rows make a tile of this many columns worth a program."""
    return min(max(1024 // columns, 1), 32)
