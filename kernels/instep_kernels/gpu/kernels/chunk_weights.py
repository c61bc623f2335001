"""The part of a scan that needs no state, with a program for each chunk and head.

With a head's state S at a chunk's start, and its keys K, queries Q and values V in columns:

    U = V for Mamba2, and (V - S K recall) beta solved^T for the delta rule
    outputs = S Q carry + U mixing^T
    next S = decay S + U remain K^T

A record holds `mixing` and `solved`, which are triangular, `carry`, `remain`, `recall` and `beta`,
which scale each column, and `decay`. The same programs save the open chunk.
"""

import triton
import triton.language as tl

from instep_kernels.gpu.kernels.arithmetic import clamped, dot, sigmoid, softplus
from instep_kernels.gpu.kernels.chunks import (
    CHUNK,
    dot_halves,
    finite,
    first_record,
    halves,
    load_chunk,
    span_of,
)
from instep_kernels.gpu.kernels.launch import kernel
from instep_kernels.scan_layout import CHUNK_TOKENS

# A record's rows, each of a chunk's length. `mixing` comes first, and Mamba2 ends before `recall`.
CARRY, REMAIN, DECAY, RECALL, BETA, SOLVED = (tl.constexpr(CHUNK_TOKENS + row) for row in range(6))
_LEVELS = tl.constexpr(32)
_COPIED = tl.constexpr(64)


def record_size(*, delta: bool) -> int:
    return CHUNK_TOKENS * (2 * CHUNK_TOKENS + 5 if delta else CHUNK_TOKENS + 3)


@triton.jit
def key_head_of(head, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr):
    return head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)


@triton.jit
def _pick(matrix, chosen, AXIS: tl.constexpr):
    """One entry along the axis, so the order of adding does not matter."""
    return tl.sum(tl.where(chosen, matrix, 0.0), AXIS, keep_dims=True)


@triton.jit
def _inverse(lower, t, j):
    """Of the identity plus the strictly lower triangle, by blocks that double in size."""
    zeros = tl.zeros([CHUNK, CHUNK], tl.float32)
    inverse = tl.where(t == j, 1.0, tl.where((t > j) & (t ^ j == 1), -lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = tl.where((t > j) & ((t ^ j) >> level == 1), lower, 0.0)
        inverse -= dot(inverse, dot(corners, inverse, zeros), zeros)
    return inverse


@triton.jit
def _save(target, x, stride, kept, head, HEADS: tl.constexpr, SIZE: tl.constexpr, last, chunk):
    """Copies one head's part of a chunk's rows, up to the place `last`."""
    t = tl.arange(0, CHUNK)[:, None]
    for start in range(0, SIZE, _COPIED):
        column = start + tl.arange(0, _COPIED)[None, :]
        own, wanted = head * SIZE + column, (t <= last) & (column < SIZE)
        rows = load_chunk(x, stride, kept, HEADS * SIZE, t, own, wanted, chunk)
        tl.store(target + t * (HEADS * SIZE) + own, rows, wanted)


@kernel
def weigh_chunks(
    records, queries, query_stride, keys, key_stride, values, value_stride, dt, dt_stride,
    beta, beta_stride, rates, step_bias, low, high, scale,
    states, slot_stride, positions, span_starts, state_reads, state_writes, spans,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr, SIZE: tl.constexpr,
    DEPTH: tl.constexpr, RECORD: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    DT: tl.constexpr, BETAS: tl.constexpr,
):  # fmt: skip
    """Without `beta` it is Mamba2, whose steps lie between `low` and `high`."""
    record, head = tl.program_id(0), tl.program_id(1)
    span = span_of(record, span_starts, spans)
    first, end = tl.load(span_starts + span), tl.load(span_starts + span + 1)
    if first == end:
        return
    row = first - tl.load(positions + first) % CHUNK + (record - first_record(span, first)) * CHUNK
    if row >= end:
        return
    read = tl.load(state_reads + span).to(tl.int64)
    slot, chunk = states + read * slot_stride, (row, first, end, read >= 0)
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    row_dt = load_chunk(dt, dt_stride, slot + DT, HEADS, t, head, True, chunk)
    if beta is not None:
        row_beta = load_chunk(beta, beta_stride, slot + BETAS, HEADS, t, head, True, chunk)
    # A chunk's last row leaves nothing open.
    unclosed = (row + t >= first) & (row + t < end) & (t < CHUNK - 1)
    saved = tl.load(state_writes + row + t, unclosed, -1) >= 0

    key_head = key_head_of(head, HEADS, KEY_HEADS, TILED)
    zeros = tl.zeros([CHUNK, CHUNK], tl.float32)
    scores, squares, overlaps = zeros, zeros, zeros
    for start in range(0, DEPTH, _LEVELS):
        level = start + tl.arange(0, _LEVELS)[None, :]
        shared, deep = key_head * DEPTH + level, level < DEPTH
        q = load_chunk(queries, query_stride, None, 0, t, shared, deep, chunk)
        k = load_chunk(keys, key_stride, slot + KEYS, KEY_HEADS * DEPTH, t, shared, deep, chunk)
        q_high, q_low = halves(q)
        k_high, k_low = halves(k)
        scores = dot_halves(q_high, q_low, tl.trans(k_high), tl.trans(k_low), scores)
        if beta is not None:
            squares = dot_halves(q_high, q_low, tl.trans(q_high), tl.trans(q_low), squares)
            overlaps = dot_halves(k_high, k_low, tl.trans(k_high), tl.trans(k_low), overlaps)

    step = softplus(row_dt + tl.load(step_bias + head))
    if beta is None:
        step = clamped(step, low, high)
    shrink = tl.maximum(step * tl.load(rates + head), -1e30, tl.PropagateNan.ALL)
    # Sums are products, whose order no layout changes. This one is over the rows in (j, t].
    between = dot(tl.where(t >= j, 1.0, 0.0), tl.where(t > j, finite(shrink), 0.0), zeros)
    between += shrink - shrink
    decays = tl.exp(between)
    since_start = tl.exp(_pick(between, j == 0, 1) + _pick(shrink, t == 0, 0))
    out = records + (record.to(tl.int64) * HEADS + head) * RECORD
    if beta is None:
        query_scale, key_scale = 1.0, _pick(step, t == j, 0)
    else:
        query_scale = tl.rsqrt(_pick(squares, t == j, 1) + 1e-6) * scale
        unit = tl.rsqrt(_pick(overlaps, t == j, 1) + 1e-6)
        key_scale, strength = _pick(unit, t == j, 0), sigmoid(row_beta)
        lower = finite(overlaps * decays * key_scale * (unit * strength))
        tl.store(out + (SOLVED + t) * CHUNK + j, _inverse(lower, t, j))
        tl.store(out + RECALL * CHUNK + t, since_start * unit)
        tl.store(out + BETA * CHUNK + t, strength)
    decays *= key_scale
    tl.store(out + t * CHUNK + j, tl.where(t >= j, scores * decays * query_scale, 0.0))
    tl.store(out + CARRY * CHUNK + t, since_start * query_scale)
    # An open chunk leaves the state as it is.
    closed, final = row + CHUNK <= end, t == CHUNK - 1
    tl.store(out + REMAIN * CHUNK + j, tl.where(closed, _pick(decays, final, 0), 0.0))
    tl.store(out + DECAY * CHUNK + 0 * t, tl.where(closed, since_start, 1.0), final)

    last = tl.min(tl.where(saved, t, CHUNK))
    while last < CHUNK:
        target = states + tl.load(state_writes + row + last).to(tl.int64) * slot_stride
        tl.store(target + DT + t * HEADS + head, row_dt, t <= last)
        if beta is not None:
            tl.store(target + BETAS + t * HEADS + head, row_beta, t <= last)
        _save(target + VALUES, values, value_stride, slot + VALUES, head, HEADS, SIZE, last, chunk)
        if head < KEY_HEADS if TILED else head % (HEADS // KEY_HEADS) == 0:
            _save(
                target + KEYS,
                keys,
                key_stride,
                slot + KEYS,
                key_head,
                KEY_HEADS,
                DEPTH,
                last,
                chunk,
            )
        last = tl.min(tl.where(saved & (t > last), t, CHUNK))
