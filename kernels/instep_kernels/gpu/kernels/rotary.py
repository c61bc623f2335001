"""Rotary position embeddings."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import narrow
from instep_kernels.gpu.kernels.deferred import Deferred
from instep_kernels.gpu.kernels.launch import kernel
from instep_kernels.gpu.kernels.pointwise import launch_over, own_tile


@kernel
def find_angles(
    out, positions, shifts, frequencies, scale, rows,
    ROW_PAIRS: tl.constexpr, COLUMN_PAIRS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    position = tl.load(positions + row, row < rows, 0)
    if shifts is not None:
        turn = column % 3
        axis = tl.where(column // 3 < tl.where(turn == 1, ROW_PAIRS, COLUMN_PAIRS), turn, 0)
        position = position + tl.load(shifts + row * 3 + axis, real, 0)
    angle = position.to(tl.float32) * tl.load(frequencies + column, column < WIDTH, 0.0)
    tl.store(out + row * (2 * WIDTH) + column, tl.cos(angle) * scale, real)
    tl.store(out + row * (2 * WIDTH) + WIDTH + column, tl.sin(angle) * scale, real)


def rotary_angles(
    positions: Tensor,
    frequencies: Tensor,
    scale: float,
    shifts: Tensor | None = None,
    row_pairs: int = 0,
    column_pairs: int = 0,
) -> Tensor:
    rows, width = len(positions), len(frequencies)
    out = frequencies.new_empty(rows, 2 * width)
    operands = out, positions, shifts, frequencies, float(scale)
    launch_over(find_angles, rows, width, *operands, ROW_PAIRS=row_pairs, COLUMN_PAIRS=column_pairs)
    return out


@triton.jit
def rotated(
    x_row, angle_row, column, real, HEAD: tl.constexpr, AXES: tl.constexpr, PAIRS: tl.constexpr
):
    PART: tl.constexpr = HEAD // AXES
    within = column % PART
    turns, leads = real & (within < 2 * PAIRS), within < PAIRS
    own = tl.load(x_row + column, real, 0.0)
    other = tl.load(x_row + column + tl.where(leads, PAIRS, -PAIRS), turns, 0.0)
    angle = angle_row + column % HEAD // PART * (2 * PAIRS) + within % PAIRS
    cos, sin = tl.load(angle, turns, 0.0), tl.load(angle + PAIRS, turns, 0.0)
    return tl.where(turns, own * cos + other * tl.where(leads, -sin, sin), own)


@kernel
def rotate_heads(
    out, x, x_stride, angles, angle_stride, rows,
    HEAD: tl.constexpr, AXES: tl.constexpr, PAIRS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    x_row, angle_row = x + row * x_stride, angles + row * angle_stride
    values = rotated(x_row, angle_row, column, real, HEAD, AXES, PAIRS)
    tl.store(out + row * WIDTH + column, narrow(values, out.dtype.element_ty), real)


class Rotated(Deferred):
    def __init__(self, x: Tensor, angles: Tensor, head_size: int, axes: int) -> None:
        super().__init__(*x.shape)
        width = angles.shape[1]
        if x.shape[1] % head_size or head_size % axes or width % (2 * axes) or width > head_size:
            raise ValueError(
                f"Cannot rotate {x.shape[1]} columns as heads of {head_size} "
                f"by {width // 2} angles on {axes} axes."
            )
        self.x, self.angles, self.head_size, self.axes = x, angles, head_size, axes
        self.pairs = width // (2 * axes)

    def turns_like(self, other: "Rotated") -> bool:
        alike = (self.head_size, self.axes) == (other.head_size, other.axes)
        return alike and self.angles is other.angles

    def compute(self, dtype: torch.dtype) -> Tensor:
        out = self.x.new_empty(self.shape, dtype=dtype)
        launch_over(
            rotate_heads,
            *out.shape,
            *(out, self.x, self.x.stride(0), self.angles, self.angles.stride(0)),
            HEAD=self.head_size,
            AXES=self.axes,
            PAIRS=self.pairs,
        )
        return out
