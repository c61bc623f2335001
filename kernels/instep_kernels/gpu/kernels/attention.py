"""Paged attention: one compiled kernel for each kind of layer, whatever the step holds.

A program takes one key head and a tile of a span's (query, head) pairs. For a prompt it walks all
their keys, and folds run after run in registers. For a short span each run has a program, and the
last to finish does the same fold from scratch memory.

Blocks and runs of keys start at multiples of their size, and one that a query cannot see leaves
its sums as they were. So a query's result does not depend on which others share its tile.

A latent key is read as two tiles: the part that is also the value, and the tail after it.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.cache_layers import CacheMemory, KvLayer, kv_scales, kv_share
from instep_kernels.gpu.kernels.arithmetic import dot
from instep_kernels.gpu.kernels.attention_runs import (
    RUN_KEYS,
    empty,
    fold,
    fold_stored,
    store_partial,
    store_result,
)
from instep_kernels.gpu.kernels.attention_work import (
    NO_WINDOW,
    Work,
    divide,
    find_task,
    scratch_slots,
)
from instep_kernels.gpu.kernels.cache import page_tables
from instep_kernels.gpu.kernels.kv_format import PAGE, kv_format, load_side, narrowest_tile
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two
from instep_kernels.gpu.kernels.step import DeviceStep

WIDEST_HEAD = 512
PROGRAMS_FOR_RUNS = 512
"""Beyond one for each tile and head. Those with no task end at once; with more tasks, they loop."""
_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _walk_keys(
    query, query_tail, firsts, ends, first, end, cache, scales, page_stride, table, head, scale,
    KV: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
    TAIL: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The folded partial of the keys in [first, end), of which a query sees [firsts, ends)."""
    all_peak, all_mass, all_sums = empty(PAIRS, COLUMNS)
    peak, mass, sums = empty(PAIRS, COLUMNS)
    # One loop for all runs, so that its loads stay ahead from one run into the next.
    for block in range(first // KEYS, tl.cdiv(end, KEYS)):
        at = block * KEYS + tl.arange(0, KEYS)
        # Other places may hold NaN, or lie in pages that were given back.
        written = (at >= first) & (at < end)
        page = tl.load(table + at // PAGE, written, 0).to(tl.int64)
        keys = load_side(
            cache, scales, page_stride, page, at, head, written,
            0, 0, KV.value_size, KV, KEYS, COLUMNS,
        )  # fmt: skip
        scores = tl.full([PAIRS, KEYS], 0, tl.float32)
        if TAIL:
            values, tail = keys, load_side(
                cache, scales, page_stride, page, at, head, written,
                0, KV.value_size, KV.head_size, KV, KEYS, TAIL,
            )  # fmt: skip
            scores = dot(query_tail, tl.trans(tail), scores)
        else:
            values = load_side(
                cache, scales, page_stride, page, at, head, written,
                1, 0, KV.value_size, KV, KEYS, COLUMNS,
            )  # fmt: skip
        if block % (RUN // KEYS) == 0:
            all_peak, all_mass, all_sums = fold(all_peak, all_mass, all_sums, peak, mass, sums)
            peak, mass, sums = empty(PAIRS, COLUMNS)
        scores = dot(query, tl.trans(keys), scores) * scale
        seen = (at[None, :] >= firsts[:, None]) & (at[None, :] < ends[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        sums = dot(weights.to(values.dtype), values, sums * fade[:, None])
        peak = higher
    return fold(all_peak, all_mass, all_sums, peak, mass, sums)


@triton.jit
def _place_of(pair, head, HEADS: tl.constexpr, SHARING: tl.constexpr):
    """A pair's index in [row, query head]."""
    return (pair // SHARING * HEADS + head) * SHARING + pair % SHARING


@triton.jit
def _load_queries(starts, real, FIRST: tl.constexpr, END: tl.constexpr, COLUMNS: tl.constexpr):
    within = FIRST + tl.arange(0, COLUMNS)[None, :]
    return tl.load(starts[:, None] + within, real[:, None] & (within < END), 0.0)


@kernel
def attend_pages(
    out, scratch, tasks, arrivals, queries, query_stride, sinks, cache, scales, page_stride,
    positions, visible_ends, span_starts, pages, page_starts, groups, group, scale, window,
    first_key, looks_ahead, spans,
    SEES_OWN: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr, KV: tl.constexpr,
    PAIRS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, TAIL: tl.constexpr,
    RUN: tl.constexpr, FOLDED: tl.constexpr,
):  # fmt: skip
    count = tl.load(tasks)
    for turn in tl.range(tl.program_id(0), count * HEADS, tl.num_programs(0), disable_licm=True):
        # A prompt's last tiles have the most keys, and go first.
        task, head = count - 1 - turn // HEADS, turn % HEADS
        span, tile, part, parts, first_run, first_slot = find_task(tasks, task, spans)
        start_row, end_row = tl.load(span_starts + span), tl.load(span_starts + span + 1)
        tile_first = start_row * SHARING + tile * PAIRS
        tile_end = tl.minimum(tile_first + PAIRS, end_row * SHARING)

        pair = tile_first + tl.arange(0, PAIRS)
        real, row = pair < tile_end, pair // SHARING
        position = tl.load(positions + row, real, 0)
        given = tl.load(visible_ends + row, pair < tile_end * looks_ahead, 0)
        ends = tl.where(given > 0, given, tl.where(real, position + SEES_OWN, 0))
        firsts = tl.where(real, tl.maximum(position - window + 1, first_key), _LAST)
        first, end = tl.min(firsts), tl.max(ends)
        if parts > 1:
            first = tl.maximum(first, (first_run + part) * RUN)
            end = tl.minimum(end, (first_run + part + 1) * RUN)

        own = row.to(tl.int64) * query_stride + (head * SHARING + pair % SHARING) * KV.head_size
        query = _load_queries(queries + own, real, 0, KV.value_size, COLUMNS)
        query_tail = None
        if TAIL:
            query_tail = _load_queries(queries + own, real, KV.value_size, KV.head_size, TAIL)
        table = pages + tl.load(page_starts + span * groups + group)
        peak, mass, sums = _walk_keys(
            query, query_tail, firsts, ends, first, end, cache, scales, page_stride, table, head,
            scale, KV, PAIRS, KEYS, COLUMNS, TAIL, RUN,
        )  # fmt: skip

        results = _place_of(pair, head, HEADS, SHARING)
        if parts == 1:
            store_result(
                out, results, real, peak, mass, sums, sinks, HEADS * SHARING, KV.value_size, COLUMNS
            )
        else:
            # The span's scratch is [run, row, query head].
            shift = (first_slot - start_row) * (HEADS * SHARING)
            apart = (end_row - start_row) * (HEADS * SHARING)
            store_partial(scratch, results + shift + part * apart, real, peak, mass, sums, COLUMNS)
            # One thread counts for all, so all must have stored. No program waits for another.
            tl.debug_barrier()
            arrived = arrivals + (start_row * SHARING // PAIRS + span + tile) * HEADS + head
            if tl.atomic_add(arrived, 1, sem="acq_rel", scope="gpu") == parts - 1:
                tl.store(arrived, 0)
                for start in range(tile_first, tile_end, FOLDED):
                    some = start + tl.arange(0, FOLDED)
                    places, kept = _place_of(some, head, HEADS, SHARING), some < tile_end
                    highest, total, folded = fold_stored(
                        scratch, places + shift, kept, parts, apart, FOLDED, COLUMNS
                    )
                    store_result(
                        out, places, kept, highest, total, folded, sinks,
                        HEADS * SHARING, KV.value_size, COLUMNS,
                    )  # fmt: skip


@dataclass(frozen=True, slots=True)
class _Tile:
    pairs: int
    keys: int
    warps: int
    stages: int


def _tile_for(dtype: torch.dtype, columns: int) -> _Tile:
    """Keys are found through the page table, so it takes five stages to load two blocks ahead."""
    if dtype == torch.float32:
        return _Tile(16, 32, 4, 2) if columns <= 128 else _Tile(16, 16, 8, 1)
    if columns <= 128:
        return _Tile(64, 64, 4, 5)
    return _Tile(32, 32, 4, 5) if columns == 256 else _Tile(16, 16, 8, 5)


class PagedAttention:
    """One step's attention. It takes a launch for each layer, and one for each kind of layer."""

    def __init__(self, step: DeviceStep) -> None:
        self._step = step
        self.works: dict[tuple[int | None, ...], Work] = {}

    def attend(
        self,
        cache: CacheMemory,
        layer: KvLayer,
        queries: Tensor,
        scale: float,
        *,
        bidirectional: bool,
        sinks: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """`queries` have the cache's `operand_type`. The result is rounded to `dtype`."""
        step, (rows, width) = self._step, queries.shape
        sharing, rest = divmod(width, layer.heads * layer.head_size)
        if rest or rows != step.rows or layer.value_size > WIDEST_HEAD:
            raise ValueError(
                f"Queries of shape {[rows, width]} cannot attend to {layer.heads} heads of "
                f"{layer.head_size}; expected whole groups of heads, each at most {WIDEST_HEAD} "
                "wide."
            )
        query_heads, tail = layer.heads * sharing, layer.head_size - layer.value_size
        if sinks is not None and len(sinks) != query_heads:
            raise ValueError(f"{query_heads} query heads cannot have {len(sinks)} sinks.")
        columns = max(power_of_two(layer.value_size), narrowest_tile(cache))
        share, tile = kv_share(cache, layer), _tile_for(cache.kv_dtype, columns)
        work = self._work_for(layer, sharing, tile.pairs)
        looks_ahead = bidirectional and step.visible_ends is not None
        out = queries.new_empty(rows, query_heads * layer.value_size, dtype=dtype)
        scratch = queries.new_empty(
            scratch_slots(layer), query_heads, columns + 4, dtype=torch.float32
        )
        launch(
            attend_pages,
            (work.arrivals.numel() + PROGRAMS_FOR_RUNS,),
            *(out, scratch, work.table, work.arrivals, queries, queries.stride(0), sinks),
            *(share, kv_scales(cache, layer), share.stride(0), step.positions),
            *(step.visible_ends if looks_ahead else step.positions, step.span_starts),
            *page_tables(step, cache, layer),
            *(scale * math.log2(math.e), layer.window or NO_WINDOW, layer.first_key),
            *(int(looks_ahead), step.spans),
            warps=tile.warps,
            stages=tile.stages,
            SEES_OWN=int(layer.sees_own),
            HEADS=layer.heads,
            SHARING=sharing,
            KV=kv_format(cache, layer),
            PAIRS=tile.pairs,
            KEYS=tile.keys,
            COLUMNS=columns,
            TAIL=tail and max(power_of_two(tail), narrowest_tile(cache)),
            RUN=RUN_KEYS,
            FOLDED=min(256 * tile.warps // columns, tile.pairs),
        )
        return out

    def _work_for(self, layer: KvLayer, sharing: int, pairs: int) -> Work:
        kind = layer.heads, layer.window, layer.first_key, layer.latent, sharing, pairs
        if kind not in self.works:
            self.works[kind] = divide(self._step, layer, sharing, pairs, RUN_KEYS)
        return self.works[kind]
