"""Batch-invariant matmul (GEMM): its bits do not depend on the number of rows.

The inputs are cut into segments by the weight's shape alone. Each segment is summed from zero, and
the segments are added in order: by one program if the step fills the GPU, and otherwise by one
program each and `add_parts`.

The weights are the left operand and the rows the right one. So few rows and many use the same
tensor-core instruction, and unpacked weights go to it straight from registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import dot, narrow
from instep_kernels.gpu.kernels.deferred import Deferred, tensor
from instep_kernels.gpu.kernels.launch import kernel, launch, tiles
from instep_kernels.gpu.kernels.pointwise import add_parts, launch_over
from instep_kernels.gpu.kernels.stacks import kind_of, stack_of
from instep_kernels.gpu.kernels.unpacking import unpacked
from instep_kernels.gpu.kernels.weights import PackedWeight

ENOUGH_PROGRAMS = 128
_SHORTEST_SEGMENT = 512
_MAX_SEGMENTED_OUTPUTS = 8192


@triton.jit
def multiply_tile(
    out_row, x_row, real, weights, biases, entry, first_segment,
    FORMAT: tl.constexpr, SEGMENTS: tl.constexpr, STEPS: tl.constexpr, ALIGNMENT: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The `real` rows times the tile that a stack's `entry` names, over some segments."""
    DEPTH: tl.constexpr = FORMAT.depth
    output = tl.arange(0, OUTPUTS)
    count = tl.multiple_of(tl.load(entry + 3), ALIGNMENT)
    own = output < count
    first_row = weights + tl.multiple_of(tl.load(entry), 16)
    weight_row = first_row + (tl.where(own, output, 0) * FORMAT.stride)[:, None]
    total = tl.full([OUTPUTS, ROWS], 0, tl.float32)
    if biases is not None:
        biased = output < tl.where(first_segment == 0, count, 0)
        total += tl.load(biases + tl.load(entry + 1) + output, biased, 0.0)[:, None]
    for segment in range(SEGMENTS):
        sums = tl.full([OUTPUTS, ROWS], 0, tl.float32)
        for step in range(STEPS):
            start = ((first_segment + segment) * STEPS + step) * DEPTH
            column = start + tl.arange(0, DEPTH)[None, :]
            wanted = real[:, None]
            if FORMAT.inputs % DEPTH:
                wanted &= column < FORMAT.inputs
            x = tl.load(x_row[:, None] + column, wanted, 0.0)
            tile = unpacked(weight_row, start, FORMAT, OUTPUTS)
            if FORMAT.low_bits:
                tile = narrow(tile, x.dtype)
            sums = dot(tile, tl.trans(x), sums)
        total += sums
    place = out_row[None, :] + (tl.multiple_of(tl.load(entry + 2), ALIGNMENT) + output)[:, None]
    tl.store(place, total, own[:, None] & real[None, :])


@kernel
def multiply_rows(
    out, x, x_stride, weights, biases, table, rows,
    WIDTH: tl.constexpr, FORMAT: tl.constexpr, SEGMENTS: tl.constexpr, STEPS: tl.constexpr,
    ALIGNMENT: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    part = tl.program_id(2)
    multiply_tile(
        out + (row * tl.num_programs(2) + part) * WIDTH, x + row * x_stride, row < rows,
        weights, biases, table + 4 * tl.program_id(1), part,
        FORMAT, SEGMENTS, STEPS, ALIGNMENT, OUTPUTS, ROWS,
    )  # fmt: skip


@dataclass(frozen=True, slots=True)
class Tile:
    """A matmul's launch configuration. None of it bears on the order of a sum."""

    outputs: int
    rows: int
    warps: int
    stages: int


def tile_for(weight: PackedWeight, rows: int) -> Tile:
    if weight.operand == torch.float32:
        return Tile(64, 16, 4, 3) if rows <= 16 else Tile(64, 64, 8, 2)
    quantised = bool(weight.format.low_bits)
    if rows <= 16:
        return Tile(64, 16, 4, 4 if quantised else 6)
    if rows <= 128:
        return Tile(64, 64, 4, 3 if quantised else 4)
    return Tile(128, 128, 8, 2 if quantised else 4)


@cache
def _segments(outputs: int, inputs: int, depth: int) -> int:
    if outputs > _MAX_SEGMENTED_OUTPUTS:
        return 1
    # Blind to the outputs from here on, so that queries, keys and values can share a launch.
    most = min(4 if inputs <= 8192 else 8, max(inputs // _SHORTEST_SEGMENT, 1))
    return next(count for count in range(most, 0, -1) if tiles(inputs, depth) % count == 0)


def operand_for(x: Tensor | Deferred, weight: PackedWeight) -> Tensor:
    operand = tensor(x, weight.operand)
    if operand.shape[1] != weight.inputs:
        raise ValueError(
            f"Rows of {operand.shape[1]} do not fit a weight of {weight.inputs} inputs."
        )
    return operand


def project(x: Tensor | Deferred, weights: Sequence[PackedWeight]) -> list[Tensor]:
    def sharing(weight: PackedWeight) -> tuple[object, int]:
        return kind_of(weight), _segments(weight.outputs, weight.inputs, weight.format.depth)

    results: list[Tensor] = []
    for (_, segments), alike in groupby(weights, sharing):
        members = list(alike)
        joined = _multiply(operand_for(x, members[0]), members, segments)
        results += torch.split(joined, [member.outputs for member in members], 1)
    return results


def _multiply(x: Tensor, weights: Sequence[PackedWeight], segments: int) -> Tensor:
    rows, first = len(x), weights[0]
    tile = tile_for(first, rows)
    stack = stack_of(weights, tile.outputs)
    grid = tiles(rows, tile.rows), len(stack.table)
    parts = segments if grid[0] * grid[1] < ENOUGH_PROGRAMS else 1
    sums = x.new_empty(rows, parts * stack.width, dtype=torch.float32)
    launch(
        multiply_rows,
        (*grid, parts),
        *(sums, x, x.stride(0), first.data, first.bias, stack.table, rows),
        warps=tile.warps,
        stages=tile.stages,
        WIDTH=stack.width,
        FORMAT=first.format,
        SEGMENTS=segments // parts,
        STEPS=tiles(first.inputs, first.format.depth) // segments,
        ALIGNMENT=stack.alignment,
        OUTPUTS=tile.outputs,
        ROWS=tile.rows,
    )
    if parts == 1:
        return sums
    out = sums.new_empty(rows, stack.width)
    launch_over(add_parts, rows, stack.width, out, sums, PARTS=parts)
    return out
