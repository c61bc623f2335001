"""Grouped expert matmuls. A visit is one row's use of one expert: `row * chosen + rank`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from instep_kernels.collectives import AllGather
from instep_kernels.gpu.kernels.arithmetic import clamped, narrow, sigmoid
from instep_kernels.gpu.kernels.deferred import Deferred, Lazy, Pointwise
from instep_kernels.gpu.kernels.gather import all_gather
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two, tiles
from instep_kernels.gpu.kernels.matmul import multiply_tile, operand_for, tile_for
from instep_kernels.gpu.kernels.permutation import permuted
from instep_kernels.gpu.kernels.pointwise import launch_over, own_tile
from instep_kernels.gpu.kernels.stacks import kind_of, stack_of
from instep_kernels.gpu.kernels.weights import PackedWeight
from instep_kernels.handles import Activation
from instep_kernels.mixer_ops import ClampedSwiglu, ExpertWeights

_SCANNED = tl.constexpr(1024)


@kernel
def list_visits(lists, counts, routes, route_stride, real_rows, rows, CHOSEN: tl.constexpr):
    """One program for each expert, whose list has room for every visit."""
    expert = tl.program_id(0)
    own = lists + expert.to(tl.int64) * rows * CHOSEN
    visits = rows * CHOSEN
    if real_rows is not None:
        visits = tl.load(real_rows) * CHOSEN
    count = tl.full([], 0, tl.int32)
    for start in range(0, visits, _SCANNED):
        visit = start + tl.arange(0, _SCANNED)
        place = routes + (visit // CHOSEN).to(tl.int64) * route_stride + visit % CHOSEN
        mine = tl.load(place, visit < visits, -1.0) == expert.to(tl.float32)
        tl.store(own + count + tl.cumsum(mine.to(tl.int32), 0) - 1, visit, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


@kernel
def multiply_visits(
    out, x, weights, biases, table, lists, counts, rows, X_STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr, SHARING: tl.constexpr, EXPERTS: tl.constexpr, SEARCHED: tl.constexpr,
    WIDTH: tl.constexpr, FORMAT: tl.constexpr, STEPS: tl.constexpr, ALIGNMENT: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each visit has a row of `out`, and `SHARING` of them have one of `x`."""
    tile, ids = tl.program_id(0), tl.arange(0, SEARCHED)
    sizes = (tl.load(counts + ids, ids < EXPERTS, 0) + ROWS - 1) // ROWS
    earlier = tl.cumsum(sizes, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    at = (tile - tl.sum(tl.where(earlier, sizes, 0))) * ROWS + tl.arange(0, ROWS)
    real = at < tl.load(counts + expert)
    visit = tl.load(lists + expert.to(tl.int64) * rows * CHOSEN + at, real, 0).to(tl.int64)
    multiply_tile(
        out + visit * WIDTH, x + visit // SHARING * X_STRIDE, real, rows,
        weights, biases, table + 4 * (expert * tl.num_programs(1) + tl.program_id(1)), 0,
        FORMAT, 0, 1, STEPS, ALIGNMENT, OUTPUTS, ROWS,
    )  # fmt: skip


@kernel
def weigh_visits(
    out, results, routes, route_stride, rows,
    CHOSEN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for rank in tl.static_range(CHOSEN):
        share = tl.load(routes + row * route_stride + CHOSEN + rank, row < rows)
        total += share * tl.load(results + (row * CHOSEN + rank) * WIDTH + column, real)
    tl.store(out + row * WIDTH + column, total, real)


@kernel
def clamped_swiglu(
    out, gates, gate_stride, ups, up_stride, slope, limit, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    gate = tl.load(gates + row * gate_stride + column, real)
    gate = tl.where(gate > limit, limit, gate)
    up = clamped(tl.load(ups + row * up_stride + column, real), -limit, limit)
    values = gate * sigmoid(slope * gate) * (up + 1)
    tl.store(out + row * WIDTH + column, narrow(values, out.dtype.element_ty), real)


def _activated(kind: Activation | ClampedSwiglu, gate: Tensor | None, up: Tensor) -> Deferred:
    if not isinstance(kind, ClampedSwiglu):
        return Pointwise(up, kind) if gate is None else Pointwise(gate, kind, times=up)
    if gate is None:
        raise ValueError("A clamped SwiGLU needs a gate.")
    operands = gate, gate.stride(0), up, up.stride(0), float(kind.slope), float(kind.limit)
    rows, width = up.shape

    def compute(dtype: torch.dtype) -> Tensor:
        out = up.new_empty(rows, width, dtype=dtype)
        launch_over(clamped_swiglu, rows, width, out, *operands)
        return out

    return Lazy(rows, width, compute)


@dataclass(frozen=True, slots=True)
class _Visits:
    lists: Tensor
    counts: Tensor
    routes: Tensor
    rows: int
    chosen: int

    def multiply(self, x: Tensor | Deferred, *layers: Sequence[PackedWeight]) -> Tensor:
        """Each visit's row times its expert's weight in each of the layers, side by side."""
        first, experts, visits = layers[0][0], len(self.counts), self.rows * self.chosen
        operand = permuted(operand_for(x, first), layers[0], self.routes)
        # Twice the mean, since some experts are busier than others.
        tile = tile_for(first, min(2 * visits // experts, self.rows))
        members = [weight for own in zip(*layers, strict=True) for weight in own]
        stack = stack_of(members, tile.outputs, experts)
        out = operand.new_empty(visits, stack.width, dtype=torch.float32)
        launch(
            multiply_visits,
            (min(visits, visits // tile.rows + experts), len(stack.table) // experts),
            *(out, operand, first.data, first.bias, stack.table),
            *(self.lists, self.counts, self.rows),
            warps=tile.warps,
            stages=tile.stages,
            X_STRIDE=operand.stride(0),
            CHOSEN=self.chosen,
            SHARING=self.chosen if len(operand) == self.rows else 1,
            EXPERTS=experts,
            SEARCHED=power_of_two(experts),
            WIDTH=stack.width,
            FORMAT=first.format,
            STEPS=tiles(first.inputs, first.format.depth),
            ALIGNMENT=stack.alignment,
            OUTPUTS=tile.outputs,
            ROWS=tile.rows,
        )
        return out


def mix_experts(
    x: Tensor | Deferred,
    routes: Tensor,
    weights: ExpertWeights,
    real_rows: Tensor | None,
    gather: AllGather | None = None,
) -> Tensor:
    """Rows from `real_rows[0]` on visit no expert, so padding costs no weights' traffic."""
    rows, chosen, experts = len(routes), routes.shape[1] // 2, len(weights.up)
    if len(weights.down) != experts or len(weights.gate) not in (0, experts):
        raise ValueError("Each expert needs the same weights as the others.")
    lists = routes.new_empty(experts, rows * chosen, dtype=torch.int32)
    visits = _Visits(lists, lists.new_empty(experts), routes, rows, chosen)
    arguments = lists, visits.counts, routes, routes.stride(0), real_rows, rows
    launch(list_visits, (experts,), *arguments, CHOSEN=chosen)

    gate: Tensor | None = None
    if not weights.gate:
        up = visits.multiply(x, weights.up)
    elif kind_of(weights.gate[0]) == kind_of(weights.up[0]) and all(
        gate.order is up.order for gate, up in zip(weights.gate, weights.up, strict=True)
    ):
        up = visits.multiply(x, weights.gate, weights.up)
    else:
        gate, up = visits.multiply(x, weights.gate), visits.multiply(x, weights.up)
    if up.shape[1] == 2 * (gather.own_width if gather else weights.down[0].inputs):
        gate, up = up.chunk(2, 1)
    inner: Tensor | Deferred = _activated(weights.activation, gate, up)
    if gather:
        inner = all_gather(inner, gather, weights.down[0].operand)
    results = visits.multiply(inner, weights.down)

    out = results.new_empty(rows, results.shape[1])
    launch_over(weigh_visits, *out.shape, out, results, routes, routes.stride(0), CHOSEN=chosen)
    return out
