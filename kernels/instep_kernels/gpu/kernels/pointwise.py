"""Kernels that treat each value by itself, or only move it."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import activated, clamped, narrow, widen
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two, rows_beside, tiles


def launch_over(kernel: Any, rows: int, width: int, *arguments: Any, **constants: Any) -> None:
    """For a kernel that finds its place with `own_tile`."""
    columns = min(power_of_two(width), 1024)
    height = rows_beside(columns)
    grid = tiles(rows, height), tiles(width, columns)
    launch(kernel, grid, *arguments, rows, WIDTH=width, ROWS=height, COLUMNS=columns, **constants)


@triton.jit
def own_tile(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, and which of them exist."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row.to(tl.int64), column, (row < rows) & (column < WIDTH)


def stride_of(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)


@kernel
def map_values(
    out, x, x_stride, times, times_stride, plus, plus_stride, factor, low, high, rows,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    values = activated(widen(tl.load(x + row * x_stride + column, real)), ACTIVATION)
    if times is not None:
        values *= tl.load(times + row * times_stride + column, real)
    if factor is not None:
        values *= factor
    if plus is not None:
        values += tl.load(plus + row * plus_stride + column, real)
    if low is not None:
        values = clamped(values, low, high)
    tl.store(out + row * WIDTH + column, narrow(values, out.dtype.element_ty), real)


def pointwise(
    out: Tensor,
    x: Tensor,
    activation: str,
    times: Tensor | float | None,
    plus: Tensor | None,
    limits: tuple[float, float] | None,
) -> None:
    """`activation(x) * times + plus`, within the limits."""
    other = times if isinstance(times, Tensor) else None
    factor = float(times) if isinstance(times, int | float) else None
    low, high = map(float, limits) if limits else (None, None)
    operands = x, x.stride(0), other, stride_of(other), plus, stride_of(plus)
    launch_over(map_values, *x.shape, out, *operands, factor, low, high, ACTIVATION=activation)


@kernel
def copy_values(
    out, out_stride, x, x_stride, sources, rows,
    RUN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    source_row, source_column = row, column
    if sources is not None:
        source_row = tl.load(sources + row, row < rows, -1).to(tl.int64)
        real &= source_row >= 0
    if RUN:
        source_column += column // RUN * RUN
    values = tl.load(x + source_row * x_stride + source_column, real)
    tl.store(out + row * out_stride + column, values, real)


def copy(out: Tensor, x: Tensor, sources: Tensor | None = None, *, run: int = 0) -> Tensor:
    """Each row from the row of `x` that `sources` names, unless that is negative.

    With `run`, every other run of so many columns is passed over.
    """
    launch_over(copy_values, *out.shape, out, out.stride(0), x, x.stride(0), sources, RUN=run)
    return out
