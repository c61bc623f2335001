"""Cuts spans into chunks at absolute positions, for the two kernels of a scan.

A chunk's rows before its span come from the slot, and those after it are zeros. No row's result
depends on a later one, so it is the same wherever the span starts and ends.
"""

import triton
import triton.language as tl

from instep_kernels.gpu.kernels.arithmetic import dot, narrow
from instep_kernels.scan_layout import CHUNK_TOKENS

CHUNK = tl.constexpr(CHUNK_TOKENS)
_SEARCHED = tl.constexpr(128)


def chunk_records(rows: int, spans: int) -> int:
    """How many records are enough for the chunks of any step of this shape."""
    return min(rows, rows // CHUNK_TOKENS + 2 * spans)


@triton.jit
def first_record(span, first):
    """Of the span whose first row is `first`. Either term leaves room for all earlier chunks."""
    return tl.minimum(first, first // CHUNK + 2 * span)


@triton.jit
def span_of(record, span_starts, spans):
    begun = tl.zeros([_SEARCHED], tl.int32)
    for start in range(0, spans, _SEARCHED):
        span = start + tl.arange(0, _SEARCHED)
        first = tl.load(span_starts + span, span < spans, 0)
        begun += ((span < spans) & (first_record(span, first) <= record)).to(tl.int32)
    return tl.sum(begun) - 1


@triton.jit
def next_saved(state_writes, row, end):
    """The first row from `row` on that has a slot, or else `end`."""
    found = end
    while (found == end) & (row < end):
        rows = row + tl.arange(0, _SEARCHED)
        found = tl.min(tl.where(tl.load(state_writes + rows, rows < end, -1) >= 0, rows, end))
        row += _SEARCHED
    return found


@triton.jit
def load_chunk(x, stride, kept, WIDTH: tl.constexpr, at, column, wanted, chunk):
    """Columns of `x` at the places `at` in a chunk. `kept` has the open chunk's rows, or is None.

    `chunk` is its first row, which may lie before the span; the span's first row and its end; and
    whether the span has a slot to read.
    """
    row, first, end, resumed = chunk
    rows = row + at
    starts, held = x + rows.to(tl.int64) * stride, rows >= first
    if kept is not None:
        starts, held = tl.where(held, starts, kept + at * WIDTH), held | resumed
    return tl.load(starts + column, wanted & held & (rows < end), 0.0)


@triton.jit
def finite(x):
    """Zero for a value that zero cannot cancel, so that it spoils no earlier row of a product."""
    return tl.where(tl.abs(x) < 1e38, x, 0.0)


@triton.jit
def truncated(x):
    return (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def halves(x):
    """Two bfloat16 whose sum has 16 bits of `x`."""
    # A conversion whose result is widened again compiles to the slow, unpaired instruction.
    high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return truncated(high), narrow(x - high, tl.bfloat16)


@triton.jit
def dot_halves(a_high, a_low, b_high, b_low, sums):
    """`sums + a @ b` to about 16 bits, on tensor cores."""
    return dot(a_high, b_high, dot(a_high, b_low, dot(a_low, b_high, sums)))
