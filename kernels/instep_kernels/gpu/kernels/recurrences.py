"""Mamba2 and the gated delta rule as chunked scans, on tensor cores.

`weigh_chunks` does all that needs no state, for all chunks at once. Then a program of `scan_chunks`
takes some columns of one head's state through a span. The state changes only at chunk boundaries,
and a decoding step computes the open chunk again, so it gives the bits that a prompt gives.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.kernels.arithmetic import dot
from instep_kernels.gpu.kernels.cache import state_share
from instep_kernels.gpu.kernels.chunk_weights import (
    BETA,
    CARRY,
    DECAY,
    RECALL,
    REMAIN,
    SOLVED,
    key_head_of,
    record_size,
    weigh_chunks,
)
from instep_kernels.gpu.kernels.chunks import (
    CHUNK,
    chunk_records,
    dot_halves,
    finite,
    first_record,
    halves,
    load_chunk,
    next_saved,
    truncated,
)
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two, tiles
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.mixer_ops import GatedDelta, Mamba2
from instep_kernels.scan_layout import ScanShape

_STATE_TILE = 8192
_SMALLEST_TILE = 16


@triton.jit
def _rounded(x):
    """To the 24 bits that a slot keeps. Adding to the bits instead would turn a NaN into zero."""
    nearest = tl.fma(x, -256.0, tl.fma(x, 256.0, x))
    return (nearest.to(tl.int32, bitcast=True) & -256).to(tl.float32, bitcast=True)


@triton.jit
def _planes(slot, LOW_BYTES: tl.constexpr):
    return slot.to(tl.pointer_type(tl.uint16)), (slot + LOW_BYTES).to(tl.pointer_type(tl.uint8))


@kernel
def scan_chunks(
    out, records, queries, query_stride, keys, key_stride, values, value_stride, skips,
    states, slot_stride, positions, span_starts, state_reads, state_writes,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr, SIZE: tl.constexpr,
    DEPTH: tl.constexpr, RECORD: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    LOW_BYTES: tl.constexpr, COLUMNS: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """With `skips` it is Mamba2."""
    span, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(span_starts + span), tl.load(span_starts + span + 1)
    if first == end:
        return
    origin = first - tl.load(positions + first) % CHUNK
    read = tl.load(state_reads + span).to(tl.int64)
    slot, resumed = states + read * slot_stride, read >= 0
    t, at = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    level = tl.arange(0, LEVELS)[None, :]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    deep, own = level < DEPTH, head * SIZE + column
    wide = column < SIZE if SIZE % COLUMNS else tl.full([COLUMNS, 1], 1, tl.int1)
    shared = key_head_of(head, HEADS, KEY_HEADS, TILED) * DEPTH + level
    places, real = own * DEPTH + level, wide & deep
    saved = next_saved(state_writes, first, end)
    highs, lows = _planes(slot, LOW_BYTES)
    bits = tl.load(highs + places, real & resumed, 0).to(tl.int32) << 16
    bits |= tl.load(lows + places, real & resumed, 0).to(tl.int32) << 8
    state = bits.to(tl.float32, bitcast=True)
    transposed = at * CHUNK + t
    zeros = tl.zeros([COLUMNS, CHUNK], tl.float32)

    # The loop over chunks has no branch, so that the compiler loads ahead.
    done = 0
    while saved < end:
        write = tl.load(state_writes + saved).to(tl.int64)
        stop = (saved - origin + tl.where(saved == end - 1, CHUNK, 1)) // CHUNK
        for index in range(done, stop):
            row = origin + index * CHUNK
            record = (first_record(span, first) + index).to(tl.int64)
            weights = records + (record * HEADS + head) * RECORD
            chunk = row, first, end, resumed
            q = load_chunk(queries, query_stride, None, 0, t, shared, deep, chunk)
            k = load_chunk(keys, key_stride, slot + KEYS, KEY_HEADS * DEPTH, t, shared, deep, chunk)
            v = load_chunk(values, value_stride, slot + VALUES, HEADS * SIZE, at, own, wide, chunk)
            # Or the compiler would load them in a product's layout, a value at a time, and spill.
            v = tl.sum(v[:, :, None], 2)
            q_high, q_low = halves(q)
            k_high, k_low = halves(k)
            # One half of the state at a time, since there are no registers for both.
            top = (state.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
            half = truncated(state - top)
            result = dot(half, tl.trans(q_high), zeros)
            if skips is None:
                recalled = dot(half, tl.trans(k_high), zeros)
            half = truncated(state)
            result = dot(half, tl.trans(q_high), dot(half, tl.trans(q_low), result))
            result *= tl.load(weights + CARRY * CHUNK + at)
            if skips is None:
                recalled = dot(half, tl.trans(k_high), dot(half, tl.trans(k_low), recalled))
                v -= recalled * tl.load(weights + RECALL * CHUNK + at)
                v *= tl.load(weights + BETA * CHUNK + at)
                v_high, v_low = halves(finite(v))
                w_high, w_low = halves(tl.load(weights + SOLVED * CHUNK + transposed))
                v = dot_halves(v_high, v_low, w_high, w_low, v - v)
                result += v - v
            else:
                result += tl.load(skips + head) * v
            v_high, v_low = halves(finite(v))
            w_high, w_low = halves(tl.load(weights + transposed))
            result = dot_halves(v_high, v_low, w_high, w_low, result)
            rows = row + at
            results = out + rows.to(tl.int64) * (HEADS * SIZE) + own
            tl.store(results, result, wide & (rows >= first) & (rows < end))

            v_high, v_low = halves(v * tl.load(weights + REMAIN * CHUNK + at))
            state *= tl.load(weights + DECAY * CHUNK)
            state = _rounded(dot_halves(v_high, v_low, k_high, k_low, state))
        highs, lows = _planes(states + write * slot_stride, LOW_BYTES)
        bits = state.to(tl.int32, bitcast=True)
        tl.store(highs + places, (bits >> 16).to(tl.uint16), real)
        tl.store(lows + places, (bits >> 8).to(tl.uint8), real)
        done, saved = stop, next_saved(state_writes, saved + 1, end)


def _shape(queries: Tensor, keys: Tensor, values: Tensor, dt: Tensor, key_heads: int) -> ScanShape:
    heads, width, depths = dt.shape[1], values.shape[1], keys.shape[1]
    if width % heads or heads % key_heads or depths % key_heads or queries.shape[1] != depths:
        raise ValueError(
            f"{width} and {depths} columns do not fit {heads} heads in {key_heads} groups."
        )
    return ScanShape(
        heads=heads, size=width // heads, key_heads=key_heads, depth=depths // key_heads
    )


def _scan(
    step: DeviceStep,
    cache: CacheMemory,
    layer: Mamba2 | GatedDelta,
    inputs: tuple[Tensor, Tensor, Tensor],
    dt: Tensor,
    beta: Tensor | None = None,
) -> Tensor:
    """`inputs` are the queries, keys and values."""
    skips: Any = None
    if isinstance(layer, Mamba2):
        key_heads, tiled, skips, limits = layer.groups, False, layer.skip, layer.step_limits
    else:
        key_heads, tiled, limits = layer.key_heads, layer.tiled, (0.0, 0.0)
    shape = _shape(*inputs, dt, key_heads)
    needed, offsets = shape.state_layer(), shape.offsets
    states = state_share(cache, layer.state, needed.size, needed.spare)
    record = record_size(delta=beta is not None)
    records = dt.new_empty(chunk_records(step.rows, step.spans), shape.heads, record)
    out = dt.new_empty(step.rows, shape.heads * shape.size)

    # Tiles follow from a head's sizes alone, so that no number of heads changes a sum.
    levels = max(power_of_two(shape.depth), _SMALLEST_TILE)
    columns = max(min(power_of_two(shape.size), _STATE_TILE // levels), _SMALLEST_TILE)
    strided = [part for x in inputs for part in (x, x.stride(0))]
    slots = states, states.stride(0), step.positions, step.span_starts
    slots_used = step.state_reads, step.state_writes
    constants: dict[str, Any] = {
        "HEADS": shape.heads,
        "KEY_HEADS": key_heads,
        "TILED": tiled,
        "SIZE": shape.size,
        "DEPTH": shape.depth,
        "RECORD": record,
        "KEYS": offsets.keys,
        "VALUES": offsets.values,
    }
    launch(
        weigh_chunks,
        (len(records), shape.heads),
        *(records, *strided, dt, dt.stride(0), beta, 0 if beta is None else beta.stride(0)),
        *(layer.decay.rates, layer.decay.step_bias, *map(float, limits), shape.depth**-0.5),
        *(*slots, *slots_used, step.spans),
        DT=offsets.dt,
        BETAS=offsets.beta,
        warps=1,
        **constants,
    )
    launch(
        scan_chunks,
        (step.spans, shape.heads, tiles(shape.size, columns)),
        *(out, records, *strided, skips, *slots, *slots_used),
        stages=2,
        LOW_BYTES=offsets.low_bytes,
        COLUMNS=columns,
        LEVELS=levels,
        **constants,
    )
    return out


def mamba2(
    step: DeviceStep, cache: CacheMemory, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, layer: Mamba2
) -> Tensor:
    return _scan(step, cache, layer, (c, b, x), dt)


def gated_delta(
    step: DeviceStep, cache: CacheMemory, inputs: tuple[Tensor, ...], layer: GatedDelta
) -> Tensor:
    queries, keys, values, dt, beta = inputs
    return _scan(step, cache, layer, (queries, keys, values), dt, beta)
