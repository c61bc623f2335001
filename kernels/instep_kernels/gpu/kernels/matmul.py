"""Batch-invariant matmul (GEMM): its bits depend on neither the rows nor the other outputs.

The inputs are cut into segments by their number alone. Each segment is summed from zero, and the
segments are added in order: by one program if the step fills the GPU, and otherwise by the last to
finish of one program each.

The weights are the left operand and the rows the right one. So few rows and many use the same
tensor-core instruction, and unpacked weights go to it straight from registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import groupby

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from instep_kernels.gpu.kernels.arithmetic import activated, dot, narrow
from instep_kernels.gpu.kernels.deferred import Deferred, Lazy, Pointwise, Shards, tensor
from instep_kernels.gpu.kernels.launch import kernel, launch, tiles
from instep_kernels.gpu.kernels.permutation import permuted
from instep_kernels.gpu.kernels.stacks import ARRIVALS, kind_of, stack_of
from instep_kernels.gpu.kernels.unpacking import restored, unpacked
from instep_kernels.gpu.kernels.weights import PackedWeight

ENOUGH_PROGRAMS = 128
_SHORTEST_SEGMENT = 512
_MAX_DECODE_ROWS = 256
_FINISHED_ROWS = tl.constexpr(16)


@triton.jit
def multiply_tile(
    out_row, x_row, real, rows, weights, biases, entry, first_segment,
    FORMAT: tl.constexpr, SHARD: tl.constexpr, SEGMENTS: tl.constexpr, STEPS: tl.constexpr,
    ALIGNMENT: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The `real` rows times the tile that a stack's `entry` names, over some segments.

    The rows lie in shards of `SHARD` columns, unless that is zero.
    """
    DEPTH: tl.constexpr = FORMAT.depth
    output = tl.arange(0, OUTPUTS)
    count = tl.multiple_of(tl.load(entry + 3).to(tl.int32), ALIGNMENT)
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
            at = (first_segment + segment) * STEPS + step
            start, column = at * DEPTH, tl.arange(0, DEPTH)[None, :]
            wanted = real[:, None]
            if FORMAT.inputs % DEPTH:
                wanted &= start + column < FORMAT.inputs
            if SHARD:
                start = tl.multiple_of(start // SHARD * rows * SHARD + start % SHARD, DEPTH)
            x = tl.load(x_row[:, None] + column + start, wanted, 0.0)
            tile = unpacked(weight_row, at, FORMAT, OUTPUTS)
            if FORMAT.low_bits:
                tile = narrow(tile, x.dtype)
            sums = dot(tile, tl.trans(x), sums)
        total += restored(sums, FORMAT)
    place = out_row[None, :] + (tl.multiple_of(tl.load(entry + 2), ALIGNMENT) + output)[:, None]
    tl.store(place, total, own[:, None] & real[None, :])


@triton.jit
def _total(first, real, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    """Other programs wrote the parts, so they are read past this one's L1 cache."""
    total = tl.load(first, real, cache_modifier=".cg")
    for part in tl.static_range(1, PARTS):
        total += tl.load(first + part * WIDTH, real, cache_modifier=".cg")
    return total


@triton.jit
def _finish(
    out, sums, arrivals, table, rows, ACTIVATION: tl.constexpr, PARTS: tl.constexpr,
    WIDTH: tl.constexpr, ALIGNMENT: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The last program to arrive at a tile of `out` adds its parts, in their own order.

    With an activation, the first half of the columns gates the second.
    """
    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    tile = tl.program_id(1) % (tl.num_programs(1) // HALVES)
    counter = arrivals + tile * tl.num_programs(0) + tl.program_id(0)
    # One thread counts, after all have stored their sums.
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == HALVES * PARTS - 1:
        tl.store(counter, 0)
        entry, output = table + 4 * tile, tl.arange(0, OUTPUTS)[None, :]
        column = tl.multiple_of(tl.load(entry + 2), ALIGNMENT) + output
        own = output < tl.multiple_of(tl.load(entry + 3), ALIGNMENT)
        first_row = tl.program_id(0) * ROWS
        for start in range(first_row, tl.minimum(first_row + ROWS, rows), _FINISHED_ROWS):
            row = (start + tl.arange(0, _FINISHED_ROWS))[:, None].to(tl.int64)
            first, real = sums + row * (PARTS * WIDTH) + column, own & (row < rows)
            values = _total(first, real, PARTS, WIDTH)
            if ACTIVATION is not None:
                up = _total(first + WIDTH // 2, real, PARTS, WIDTH)
                values = activated(values, ACTIVATION) * up
            place = out + row * (WIDTH // HALVES) + column
            tl.store(place, narrow(values, out.dtype.element_ty), real)


@kernel
def multiply_rows(
    out, sums, arrivals, x, weights, biases, table, rows,
    X_STRIDE: tl.constexpr, SHARD: tl.constexpr, WIDTH: tl.constexpr, FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, SEGMENTS: tl.constexpr, STEPS: tl.constexpr,
    ALIGNMENT: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A row of `sums` holds its parts side by side. Without `out`, that is the result."""
    first, within, part = tl.program_id(0) * ROWS, tl.arange(0, ROWS), 0
    if PARTS > 1:
        part = tl.program_id(2)
    multiply_tile(
        sums + (first.to(tl.int64) * PARTS + part) * WIDTH + within * (PARTS * WIDTH),
        x + first.to(tl.int64) * X_STRIDE + within * X_STRIDE, within < rows - first, rows,
        weights, biases, table + 4 * tl.program_id(1), part,
        FORMAT, SHARD, SEGMENTS, STEPS, ALIGNMENT, OUTPUTS, ROWS,
    )  # fmt: skip
    if out is not None:
        _finish(
            out, sums, arrivals, table, rows, ACTIVATION, PARTS, WIDTH, ALIGNMENT, OUTPUTS, ROWS
        )


@kernel
def multiply_described(
    out, x, weights, biases, gates, rows, ACTIVATION: tl.constexpr,
    SHARD: tl.constexpr, WIDTH: tl.constexpr, SEGMENTS: tl.constexpr,
    STEPS: tl.constexpr, DEPTH: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The sums of `multiply_tile`, from tensor descriptors. Those read zeros beyond their edges.

    `gates` has the shape of `out`, and its activation multiplies the sums.
    """
    first_row, first_output = tl.program_id(0) * ROWS, tl.program_id(1) * OUTPUTS
    output = (first_output + tl.arange(0, OUTPUTS))[:, None]
    total = tl.full([OUTPUTS, ROWS], 0, tl.float32)
    if biases is not None:
        total += tl.load(biases + output, output < WIDTH, 0.0)
    sums = tl.full([OUTPUTS, ROWS], 0, tl.float32)
    # One loop, so that loading runs ahead across the ends of segments.
    for step in range(SEGMENTS * STEPS):
        start = step * DEPTH
        tile = x.load([start // SHARD * rows + first_row, start % SHARD])
        sums = dot(weights.load([first_output, start]), tl.trans(tile), sums)
        if step % STEPS == STEPS - 1:
            total += sums
            sums = tl.full([OUTPUTS, ROWS], 0, tl.float32)
    row = (first_row + tl.arange(0, ROWS))[None, :]
    place, real = row.to(tl.int64) * WIDTH + output, (output < WIDTH) & (row < rows)
    if gates is not None:
        total *= activated(tl.load(gates + place, real), ACTIVATION)
    tl.store(out + place, narrow(total, out.dtype.element_ty), real)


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
        return Tile(128, 64, 8, 3) if quantised else Tile(64, 64, 4, 4)
    return Tile(128, 128, 8, 2 if quantised else 4)


@cache
def _segments(inputs: int, depth: int) -> int:
    """Blind to the outputs, so that weights can share a launch, and ranks a weight."""
    most = min(4 if inputs <= 8192 else 8, max(inputs // _SHORTEST_SEGMENT, 1))
    return next(count for count in range(most, 0, -1) if tiles(inputs, depth) % count == 0)


def operand_for(x: Tensor | Deferred, weight: PackedWeight) -> Tensor:
    if x.shape[1] != weight.inputs:
        raise ValueError(f"Rows of {x.shape[1]} do not fit a weight of {weight.inputs} inputs.")
    return tensor(x, weight.operand)


def _shards_for(x: Tensor | Deferred, weight: PackedWeight) -> Tensor:
    """[shard, row, column]. Shards stay where they lie if no tile reaches across two."""
    if isinstance(x, Shards) and x.shape[1] == weight.inputs and weight.order is None:
        shards = x.shards
        if shards.dtype == weight.operand and shards.shape[2] % weight.format.depth == 0:
            return shards
    return permuted(operand_for(x, weight), [weight])[None]


class _Matmul:
    """Rows times some weights of one kind, side by side."""

    def __init__(self, x: Tensor | Deferred, weights: Sequence[PackedWeight]) -> None:
        first = weights[0]
        self.rows, self.widths = x.shape[0], [weight.outputs for weight in weights]
        self._x, self._weights = _shards_for(x, first), weights
        self._tile = tile_for(first, self.rows)
        self._segments = _segments(first.inputs, first.format.depth)
        self._steps = tiles(first.inputs, first.format.depth) // self._segments

    @property
    def can_gate(self) -> bool:
        """Without the copy engine, a large step gains nothing: its halves leave the L2 cache."""
        halves = len(self.widths) == 2 and self.widths[0] == self.widths[1]
        small = self.rows <= _MAX_DECODE_ROWS and self._programs(0) <= ARRIVALS
        return halves and (small or self._described)

    @cached_property
    def products(self) -> Sequence[Tensor]:
        if self._described:
            return [self._multiply_described(weight) for weight in self._weights]
        return torch.split(self._multiply(), self.widths, 1)

    def gated(self, activation: str, dtype: torch.dtype) -> Tensor:
        """The activation of the first weight's outputs, times the second's."""
        if self._described:
            gate, up = self._weights
            return self._multiply_described(up, self._multiply_described(gate), activation, dtype)
        return self._multiply(activation, dtype)

    @property
    def _described(self) -> bool:
        """The copy engine takes one weight a launch, so each must fill the GPU by itself."""
        if self.rows <= _MAX_DECODE_ROWS or not self._weights[0].described:
            return False
        x, fewest = self._x, min(map(self._programs, range(len(self.widths))))
        aligned = x.stride(1) * x.itemsize % 16 == 0 and x.data_ptr() % 16 == 0
        return aligned and fewest >= ENOUGH_PROGRAMS

    def _multiply(
        self, activation: str | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        x, tile, first = self._x, self._tile, self._weights[0]
        stack = stack_of(self._weights, tile.outputs)
        grid = tiles(self.rows, tile.rows), len(stack.table)
        parts = self._segments if grid[0] * grid[1] < ENOUGH_PROGRAMS else 1
        sums, out = x.new_empty(self.rows, parts * stack.width, dtype=torch.float32), None
        if activation or parts > 1:
            out = x.new_empty(self.rows, stack.width // (2 if activation else 1), dtype=dtype)
        launch(
            multiply_rows,
            (*grid, parts),
            *(out, sums, stack.arrivals, x, first.data, first.bias, stack.table, self.rows),
            warps=tile.warps,
            stages=tile.stages,
            X_STRIDE=x.stride(1),
            SHARD=x.shape[2] if len(x) > 1 else 0,
            WIDTH=stack.width,
            FORMAT=first.format,
            ACTIVATION=activation,
            PARTS=parts,
            SEGMENTS=self._segments // parts,
            STEPS=self._steps,
            ALIGNMENT=stack.alignment,
            OUTPUTS=tile.outputs,
            ROWS=tile.rows,
        )
        return sums if out is None else out

    def _multiply_described(
        self,
        weight: PackedWeight,
        gates: Tensor | None = None,
        activation: str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        x, tile, depth = self._x, self._tile, weight.format.depth
        out = x.new_empty(self.rows, weight.outputs, dtype=dtype)
        launch(
            multiply_described,
            (tiles(self.rows, tile.rows), tiles(weight.outputs, tile.outputs)),
            out,
            TensorDescriptor.from_tensor(x.flatten(0, 1), [tile.rows, depth]),
            TensorDescriptor.from_tensor(weight.data, [tile.outputs, depth]),
            *(weight.bias, gates, self.rows),
            warps=tile.warps,
            stages=tile.stages,
            ACTIVATION=activation,
            SHARD=x.shape[2],
            WIDTH=weight.outputs,
            SEGMENTS=self._segments,
            STEPS=self._steps,
            DEPTH=depth,
            OUTPUTS=tile.outputs,
            ROWS=tile.rows,
        )
        return out

    def _programs(self, index: int) -> int:
        return tiles(self.rows, self._tile.rows) * tiles(self.widths[index], self._tile.outputs)


class _Product(Deferred):
    """One weight's outputs, held back in case a gate follows."""

    def __init__(self, matmul: _Matmul, index: int) -> None:
        super().__init__(matmul.rows, matmul.widths[index])
        self.matmul, self.index = matmul, index

    def compute(self, dtype: torch.dtype) -> Tensor:
        return tensor(self.matmul.products[self.index], dtype)


def project(x: Tensor | Deferred, weights: Sequence[PackedWeight]) -> list[Tensor | Deferred]:
    results: list[Tensor | Deferred] = []
    for _, alike in groupby(weights, lambda weight: (kind_of(weight), id(weight.order))):
        matmul = _Matmul(x, list(alike))
        results += (_Product(matmul, i) for i in (0, 1)) if matmul.can_gate else matmul.products
    return results


def gated(gate: Tensor | Deferred, up: Tensor | Deferred, activation: str) -> Deferred:
    """`activation(gate) * up`, within their matmul if they are the two halves of one."""
    if isinstance(gate, _Product) and isinstance(up, _Product):
        halves = gate.matmul is up.matmul and (gate.index, up.index) == (0, 1)
        if halves and not gate.results and not up.results:
            return Lazy(gate.shape[0], gate.shape[1], partial(gate.matmul.gated, activation))
    return Pointwise(tensor(gate), activation, times=tensor(up))
