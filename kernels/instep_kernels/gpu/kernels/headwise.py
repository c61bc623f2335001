"""Kernels that treat each head of a row by itself, as latent attention needs."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.deferred import Deferred, tensor
from instep_kernels.gpu.kernels.launch import kernel, launch, tiles
from instep_kernels.gpu.kernels.matmul import multiply_tile, tile_for
from instep_kernels.gpu.kernels.pointwise import copy, launch_over, own_tile
from instep_kernels.gpu.kernels.stacks import stack_of
from instep_kernels.gpu.kernels.weights import PackedWeight


@kernel
def multiply_heads(
    out, x, weights, biases, table, rows, X_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    HEAD: tl.constexpr, OUT_HEAD: tl.constexpr, FORMAT: tl.constexpr, STEPS: tl.constexpr,
    ALIGNMENT: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64), tl.program_id(2)
    multiply_tile(
        out + (row * HEADS + head) * OUT_HEAD, x + row * X_STRIDE + head * HEAD, row < rows, rows,
        weights, biases, table + 4 * (head * tl.num_programs(1) + tl.program_id(1)), 0,
        FORMAT, 0, 1, STEPS, ALIGNMENT, OUTPUTS, ROWS,
    )  # fmt: skip


def project_heads(x: Tensor | Deferred, weights: Sequence[PackedWeight]) -> Tensor:
    (rows, width), first, heads = x.shape, weights[0], len(weights)
    size, rest = divmod(width, heads)
    if rest or size < first.inputs:
        raise ValueError(f"Rows of {width} are not {heads} heads of {first.inputs} or more.")
    if any(weight.order is not None for weight in weights):
        raise ValueError("A head's columns cannot be permuted.")
    operand, tile = tensor(x, first.operand), tile_for(first, rows)
    stack = stack_of(weights, tile.outputs, heads)
    out = operand.new_empty(rows * heads, first.outputs + size - first.inputs, dtype=torch.float32)
    launch(
        multiply_heads,
        (tiles(rows, tile.rows), len(stack.table) // heads, heads),
        *(out, operand, first.data, first.bias, stack.table, rows),
        warps=tile.warps,
        stages=tile.stages,
        X_STRIDE=operand.stride(0),
        HEADS=heads,
        HEAD=size,
        OUT_HEAD=out.shape[1],
        FORMAT=first.format,
        STEPS=tiles(first.inputs, first.format.depth),
        ALIGNMENT=stack.alignment,
        OUTPUTS=tile.outputs,
        ROWS=tile.rows,
    )
    if size > first.inputs:
        copy(out[:, first.outputs :], tensor(x).reshape(rows * heads, size)[:, first.inputs :])
    return out.view(rows, heads * out.shape[1])


@kernel
def turn_pairs(
    out, x, x_stride, angles, angle_stride, rows, HEAD: tl.constexpr, PAIRS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    within = column % HEAD - (HEAD - 2 * PAIRS)
    turns, leads = real & (within >= 0), within % 2 == 0
    place, angle = x + row * x_stride + column, angles + row * angle_stride + within // 2
    own, other = tl.load(place, real, 0.0), tl.load(place + tl.where(leads, 1, -1), turns, 0.0)
    cos, sin = tl.load(angle, turns, 0.0), tl.load(angle + PAIRS, turns, 0.0)
    turned = tl.where(turns, own * cos + other * tl.where(leads, -sin, sin), own)
    tl.store(out + row * WIDTH + column, turned, real)


def rotate_pairs(x: Tensor, angles: Tensor, head_size: int) -> Tensor:
    pairs, odd = divmod(angles.shape[1], 2)
    if odd or x.shape[1] % head_size or 2 * pairs > head_size:
        raise ValueError(
            f"Cannot rotate {x.shape[1]} columns as heads of {head_size} by {pairs} angles."
        )
    out = x.new_empty(x.shape)
    operands = out, x, x.stride(0), angles, angles.stride(0)
    launch_over(turn_pairs, *out.shape, *operands, HEAD=head_size, PAIRS=pairs)
    return out
