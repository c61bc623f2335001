"""Attention and pooling over spans that are whole sequences.

Blocks of keys and of pooled rows are counted from a span's own rows, so neither its place in the
step nor its neighbours change a sum's order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import dot, narrow
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two, tiles
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.handles import Pooling

WIDEST_HEAD = 128
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _span_of(task, span_starts, spans, QUERIES: tl.constexpr):
    """The last span whose first task, `start // QUERIES + span`, is not after `task`."""
    low, high = spans * 0, spans
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(span_starts + middle) // QUERIES + middle <= task
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@kernel
def attend_in_spans(
    out, queries, query_stride, keys, key_stride, values, value_stride, bias, span_starts, scale,
    spans,
    HEADS: tl.constexpr, SIZE: tl.constexpr, REACH: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes one head of a tile of one span's queries."""
    task, head = tl.program_id(0), tl.program_id(1)
    span = _span_of(task, span_starts, spans, QUERIES)
    start, end = tl.load(span_starts + span), tl.load(span_starts + span + 1)
    first = start + (task - start // QUERIES - span) * QUERIES
    if first < end:
        row = (first + tl.arange(0, QUERIES))[:, None]
        within = tl.arange(0, COLUMNS)[None, :]
        column, real = head * SIZE + within, (row < end) & (within < SIZE)
        query = tl.load(queries + row.to(tl.int64) * query_stride + column, real, 0.0)
        peak = tl.full([QUERIES], float("-inf"), tl.float32)
        mass, sums = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, COLUMNS], tl.float32)
        for block in range(start, end, KEYS):
            at = block + tl.arange(0, KEYS)
            place, held = at[:, None].to(tl.int64), (at[:, None] < end) & (within < SIZE)
            key = tl.load(keys + place * key_stride + column, held, 0.0)
            value = tl.load(values + place * value_stride + column, held, 0.0)
            scores = dot(query, tl.trans(key), tl.zeros([QUERIES, KEYS], tl.float32)) * scale
            if bias is not None:
                distance = row - at[None, :]
                own = bias + head * (2 * REACH - 1) + REACH - 1
                scores += tl.load(own + distance, tl.abs(distance) < REACH, float("nan"))
            scores = tl.where(at[None, :] < end, scores * _LOG2_E, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            mass = mass * fade + tl.sum(weights, 1)
            sums = dot(weights.to(value.dtype), value, sums * fade[:, None])
            peak = higher
        result = narrow(sums / mass[:, None], out.dtype.element_ty)
        tl.store(out + row.to(tl.int64) * (HEADS * SIZE) + column, result, real)


@kernel
def pool_spans(
    out, x, x_stride, outputs, row_spans, span_starts, positions,
    MODE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one output."""
    output = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.load(outputs + output)
    end = tl.load(span_starts + tl.load(row_spans + first) + 1)
    if MODE == "last":
        first = end - 1
    sums, total = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS], tl.float32)
    peaks = tl.full([ROWS, COLUMNS], float("-inf"), tl.float32)
    for block in range(first, end, ROWS):
        row = block + tl.arange(0, ROWS)
        real = (row[:, None] < end) & (column[None, :] < WIDTH)
        values = tl.load(x + row[:, None].to(tl.int64) * x_stride + column[None, :], real, 0.0)
        weights = (row < end).to(tl.float32)
        if MODE == "weighted_mean":
            weights = (tl.load(positions + row, row < end, -1) + 1).to(tl.float32)
        sums, total = sums + values * weights[:, None], total + weights
        peaks = tl.where(real & (values > peaks), values, peaks)
    result = tl.sum(sums, 0)
    if MODE == "max":
        # The sum keeps a NaN, which comparisons drop.
        result = tl.where(result == result, tl.max(peaks, 0), result)
    elif MODE == "mean_sqrt_len":
        result /= tl.sqrt(tl.sum(total, 0))
    else:
        result /= tl.sum(total, 0)
    tl.store(out + output.to(tl.int64) * WIDTH + column, result, column < WIDTH)


def attend_spans(
    step: DeviceStep,
    heads: tuple[Tensor, Tensor, Tensor],
    head_size: int,
    scale: float,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`heads` is the queries, keys and values, of one type. The result is rounded to `dtype`."""
    queries, keys, values = heads
    count, rest = divmod(queries.shape[1], head_size)
    if rest or head_size > WIDEST_HEAD or not queries.shape == keys.shape == values.shape:
        raise ValueError(
            f"Cannot attend with shapes {[list(each.shape) for each in heads]} in heads of "
            f"{head_size}; expected one shape, of whole heads at most {WIDEST_HEAD} wide."
        )
    height, block = (16, 32) if queries.dtype == torch.float32 else (64, 64)
    out = queries.new_empty(queries.shape, dtype=dtype)
    launch(
        attend_in_spans,
        (step.rows // height + step.spans, count),
        *(out, queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0)),
        *(bias, step.span_starts, float(scale), step.spans),
        stages=2,
        HEADS=count,
        SIZE=head_size,
        REACH=0 if bias is None else (len(bias) // count + 1) // 2,
        QUERIES=height,
        KEYS=block,
        COLUMNS=max(power_of_two(head_size), 16),
    )
    return out


def pool(step: DeviceStep, x: Tensor, mode: Pooling) -> Tensor:
    width, columns = x.shape[1], 64
    out = x.new_empty(len(step.outputs), width)
    launch(
        pool_spans,
        (len(out), tiles(width, columns)),
        *(out, x, x.stride(0), step.outputs, step.row_spans, step.span_starts, step.positions),
        MODE=mode,
        WIDTH=width,
        ROWS=16,
        COLUMNS=columns,
    )
    return out
