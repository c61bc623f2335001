"""Mamba2 and the gated delta rule, row by row, so that where a step ends changes nothing.

A program keeps some columns of one head's state in registers through a whole span, and saves them
after each row that has a slot. It is one warp, so its sums wait at no barrier. A slot holds
[head, column, depth]. Each row's inputs are fetched while the row before it is computed.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.cache_layers import CacheMemory, StateLayer
from instep_kernels.gpu.kernels.arithmetic import clamped, sigmoid, softplus
from instep_kernels.gpu.kernels.cache import state_share
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two, tiles
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.mixer_ops import GatedDelta, Mamba2

_STATE_TILE = 1024


@triton.jit
def _own_state(
    states, slot_stride, state_reads,
    SIZE: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """This program's columns and levels, their places in slot zero, and the state to start from."""
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    level = tl.arange(0, LEVELS)[None, :]
    places = states + (tl.program_id(1) * SIZE + column) * DEPTH + level
    read = tl.load(state_reads + tl.program_id(0)).to(tl.int64)
    wanted = (column < SIZE) & (level < tl.where(read >= 0, DEPTH, 0))
    return column, level, places, tl.load(places + read * slot_stride, wanted, 0.0)


@kernel
def scan_mamba2(
    out, x, x_stride, b, b_stride, c, c_stride, dt, dt_stride, rates, step_bias, skips, low, high,
    states, slot_stride, span_starts, state_reads, state_writes,
    HEADS: tl.constexpr, SHARING: tl.constexpr, SIZE: tl.constexpr, DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    span, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(span_starts + span).to(tl.int64), tl.load(span_starts + span + 1)
    if first == end:
        return
    column, level, places, state = _own_state(
        states, slot_stride, state_reads, SIZE, DEPTH, COLUMNS, LEVELS
    )
    wide, deep = column < SIZE, level < DEPTH
    own, shared = head * SIZE + column, head // SHARING * DEPTH + level
    rate, bias, skip = tl.load(rates + head), tl.load(step_bias + head), tl.load(skips + head)
    next_x = tl.load(x + first * x_stride + own, wide, 0.0)
    next_b = tl.load(b + first * b_stride + shared, deep, 0.0)
    next_c = tl.load(c + first * c_stride + shared, deep, 0.0)
    next_dt = tl.load(dt + first * dt_stride + head)
    for row in range(first, end):
        row_x, row_b, row_c, row_dt = next_x, next_b, next_c, next_dt
        write, ahead = tl.load(state_writes + row).to(tl.int64), tl.minimum(row + 1, end - 1)
        next_x = tl.load(x + ahead.to(tl.int64) * x_stride + own, wide, 0.0)
        next_b = tl.load(b + ahead.to(tl.int64) * b_stride + shared, deep, 0.0)
        next_c = tl.load(c + ahead.to(tl.int64) * c_stride + shared, deep, 0.0)
        next_dt = tl.load(dt + ahead.to(tl.int64) * dt_stride + head)

        step = clamped(softplus(row_dt + bias), low, high)
        state = state * tl.exp(step * rate) + (row_x * step) * row_b
        result = tl.sum(state * row_c, 1, keep_dims=True) + skip * row_x
        tl.store(out + row * (HEADS * SIZE) + own, result, wide)
        if write >= 0:
            tl.store(places + write * slot_stride, state, wide & deep)


@triton.jit
def _unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@kernel
def scan_gated_delta(
    out, queries, query_stride, keys, key_stride, values, value_stride, dt, dt_stride,
    beta, beta_stride, rates, step_bias, scale,
    states, slot_stride, span_starts, state_reads, state_writes,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr, SIZE: tl.constexpr,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    span, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(span_starts + span).to(tl.int64), tl.load(span_starts + span + 1)
    if first == end:
        return
    column, level, places, state = _own_state(
        states, slot_stride, state_reads, SIZE, DEPTH, COLUMNS, LEVELS
    )
    wide, deep = column < SIZE, level < DEPTH
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    own, shared = head * SIZE + column, key_head * DEPTH + level
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    next_query = tl.load(queries + first * query_stride + shared, deep, 0.0)
    next_key = tl.load(keys + first * key_stride + shared, deep, 0.0)
    next_value = tl.load(values + first * value_stride + own, wide, 0.0)
    next_dt = tl.load(dt + first * dt_stride + head)
    next_beta = tl.load(beta + first * beta_stride + head)
    for row in range(first, end):
        query, key, value, row_dt, row_beta = next_query, next_key, next_value, next_dt, next_beta
        write, ahead = tl.load(state_writes + row).to(tl.int64), tl.minimum(row + 1, end - 1)
        next_query = tl.load(queries + ahead.to(tl.int64) * query_stride + shared, deep, 0.0)
        next_key = tl.load(keys + ahead.to(tl.int64) * key_stride + shared, deep, 0.0)
        next_value = tl.load(values + ahead.to(tl.int64) * value_stride + own, wide, 0.0)
        next_dt = tl.load(dt + ahead.to(tl.int64) * dt_stride + head)
        next_beta = tl.load(beta + ahead.to(tl.int64) * beta_stride + head)

        query, key = _unit_length(query), _unit_length(key)
        state *= tl.exp(softplus(row_dt + bias) * rate)
        error = value - tl.sum(state * key, 1, keep_dims=True)
        state += (error * sigmoid(row_beta)) * key
        result = tl.sum(state * query, 1, keep_dims=True) * scale
        tl.store(out + row * (HEADS * SIZE) + own, result, wide)
        if write >= 0:
            tl.store(places + write * slot_stride, state, wide & deep)


def _scan(
    kernel: Any,
    step: DeviceStep,
    cache: CacheMemory,
    state: StateLayer,
    shape: tuple[int, int, int],
    inputs: tuple[Tensor, ...],
    *arguments: Any,
    **constants: Any,
) -> Tensor:
    heads, size, depth = shape
    states = state_share(cache, state, heads * size * depth)
    levels = power_of_two(depth)
    columns = min(max(_STATE_TILE // levels, 1), power_of_two(size))
    out = inputs[0].new_empty(step.rows, heads * size)
    launch(
        kernel,
        (step.spans, heads, tiles(size, columns)),
        *(out, *(part for x in inputs for part in (x, x.stride(0))), *arguments),
        *(states, states.stride(0), step.span_starts, step.state_reads, step.state_writes),
        warps=1,
        HEADS=heads,
        SIZE=size,
        DEPTH=depth,
        COLUMNS=columns,
        LEVELS=levels,
        **constants,
    )
    return out


def _shape(
    own: Tensor, shared: tuple[Tensor, Tensor], dt: Tensor, groups: int
) -> tuple[int, int, int]:
    """The heads, and the columns and the depth of each one's state."""
    heads, width, depths = dt.shape[1], own.shape[1], shared[0].shape[1]
    if width % heads or heads % groups or depths % groups or shared[1].shape[1] != depths:
        raise ValueError(
            f"{width} and {depths} columns do not fit {heads} heads in {groups} groups."
        )
    return heads, width // heads, depths // groups


def mamba2(
    step: DeviceStep, cache: CacheMemory, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, layer: Mamba2
) -> Tensor:
    shape = _shape(x, (b, c), dt, layer.groups)
    return _scan(
        scan_mamba2,
        *(step, cache, layer.state, shape, (x, b, c, dt)),
        *(layer.decay.rates, layer.decay.step_bias, layer.skip, *map(float, layer.step_limits)),
        SHARING=shape[0] // layer.groups,
    )


def gated_delta(
    step: DeviceStep, cache: CacheMemory, inputs: tuple[Tensor, ...], layer: GatedDelta
) -> Tensor:
    queries, keys, values, dt, _ = inputs
    shape = _shape(values, (queries, keys), dt, layer.key_heads)
    return _scan(
        scan_gated_delta,
        *(step, cache, layer.state, shape, inputs),
        *(layer.decay.rates, layer.decay.step_bias, shape[2] ** -0.5),
        KEY_HEADS=layer.key_heads,
        TILED=layer.tiled,
    )
