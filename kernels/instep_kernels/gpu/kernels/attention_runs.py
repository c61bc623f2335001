"""Runs of keys, and the fold that joins their partial softmaxes.

A partial is a query's highest score, the sum of its weights, and its weighted sum of values. Each
run starts from the empty partial, and runs are folded from the first to the last. The fold is
elementwise, so it gives the same bits in any program and any layout.
"""

import math

import triton
import triton.language as tl

from instep_kernels.gpu.kernels.arithmetic import narrow

RUN_KEYS = 512
"""Runs start at multiples of this position. It decides the bits."""

_LOWEST = tl.constexpr(-1e30)
"""Finite, so that a query that has seen nothing yet subtracts no infinity from another."""
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOADED_TOGETHER = tl.constexpr(8)


@triton.jit
def empty(PAIRS: tl.constexpr, COLUMNS: tl.constexpr):
    """The partial of no keys. Folding it in, on either side, changes no value."""
    peak = tl.full([PAIRS], _LOWEST, tl.float32)
    return peak, tl.full([PAIRS], 0, tl.float32), tl.full([PAIRS, COLUMNS], 0, tl.float32)


@triton.jit
def fold(peak, mass, sums, run_peak, run_mass, run_sums):
    higher = tl.maximum(peak, run_peak)
    fade, run_fade = tl.exp2(peak - higher), tl.exp2(run_peak - higher)
    sums = sums * fade[:, None] + run_sums * run_fade[:, None]
    return higher, mass * fade + run_mass * run_fade, sums


@triton.jit
def store_partial(scratch, places, real, peak, mass, sums, COLUMNS: tl.constexpr):
    """A place holds the sums, the peak and the mass, and ends on a multiple of 16 bytes."""
    place = scratch + places * (COLUMNS + 4)
    tl.store(place[:, None] + tl.arange(0, COLUMNS)[None, :], sums, real[:, None])
    tl.store(place + COLUMNS, peak, real)
    tl.store(place + COLUMNS + 1, mass, real)


@triton.jit
def fold_stored(scratch, places, real, runs, apart, PAIRS: tl.constexpr, COLUMNS: tl.constexpr):
    """Folds partials that other programs stored, each run `apart` places after the one before."""
    peak, mass, sums = empty(PAIRS, COLUMNS)
    within = tl.arange(0, COLUMNS)[None, :]
    for first in range(0, runs, _LOADED_TOGETHER):
        # Unrolled, so that the loads wait for memory together. ".cg" skips this SM's own cache.
        for offset in tl.static_range(_LOADED_TOGETHER):
            place = scratch + (places + (first + offset) * apart) * (COLUMNS + 4)
            stored = real & (first + offset < runs)
            run_sums = tl.load(place[:, None] + within, stored[:, None], 0.0, cache_modifier=".cg")
            run_peak = tl.load(place + COLUMNS, stored, _LOWEST, cache_modifier=".cg")
            run_mass = tl.load(place + COLUMNS + 1, stored, 0.0, cache_modifier=".cg")
            peak, mass, sums = fold(peak, mass, sums, run_peak, run_mass, run_sums)
    return peak, mass, sums


@triton.jit
def store_result(
    out, results, real, peak, mass, sums, sinks,
    QUERY_HEADS: tl.constexpr, HEAD: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A query that sees no key gets zeros. Its sink is folded in last, as a run with no values."""
    if sinks is not None:
        sink = tl.load(sinks + results % QUERY_HEADS, real, 0.0) * _LOG2_E
        peak, mass, sums = fold(peak, mass, sums, sink, 1.0, tl.full(sums.shape, 0, tl.float32))
    within = tl.arange(0, COLUMNS)[None, :]
    # Adding zero clears the sign of a zero, which an empty partial may or may not have cleared.
    result = sums / tl.where(mass == 0, 1.0, mass)[:, None] + 0.0
    place = out + results.to(tl.int64)[:, None] * HEAD + within
    tl.store(place, narrow(result, out.dtype.element_ty), real[:, None] & (within < HEAD))
