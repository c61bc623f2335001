"""Paged attention: one compiled kernel for each kind of layer, whatever the step holds.

A program takes one key head and a tile of a span's (query, head) pairs. Blocks of keys start at
multiples of their size, and a block that a query cannot see leaves its sums as they were. So a
query's result does not depend on which others share its tile.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.cache_layers import CacheMemory, KvLayer
from instep_kernels.gpu.kernels.arithmetic import dot
from instep_kernels.gpu.kernels.cache import PAGE, kv_share, page_tables
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two
from instep_kernels.gpu.kernels.step import DeviceStep

WIDEST_HEAD = 512
MAX_PARTS = 16
_WANTED_PROGRAMS = 512
_SEARCHED = tl.constexpr(256)
_LAST = tl.constexpr(2**31 - 1)
_LOWEST = tl.constexpr(-1e30)
"""Finite, so that a query that has seen nothing yet subtracts no infinity from another."""


@triton.jit
def _span_of(tile, span_starts, spans, SHARING: tl.constexpr, PAIRS: tl.constexpr):
    """Span i starts at tile `first pair // PAIRS + i`, which leaves room for ragged ends."""
    span = tl.full([], -1, tl.int32)
    for start in range(0, spans, _SEARCHED):
        at = start + tl.arange(0, _SEARCHED)
        first_tile = tl.load(span_starts + at, at < spans, 0) * SHARING // PAIRS + at
        span += tl.sum(((at < spans) & (first_tile <= tile)).to(tl.int32))
    return span


@kernel
def attend_pages(
    out, masses, queries, query_stride, cache, page_stride, positions, visible_ends, span_starts,
    pages, page_starts, groups, group, scale, window, first_key, looks_ahead, spans,
    SEES_OWN: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr, HEAD: tl.constexpr,
    SLOT: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `masses`, the grid's last axis shares out the keys, and `merge_parts` must follow."""
    # The tiles with the most keys go first.
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    span = _span_of(tile, span_starts, spans, SHARING, PAIRS)
    span_first = tl.load(span_starts + span) * SHARING
    span_end = tl.load(span_starts + span + 1) * SHARING
    tile_first = span_first + (tile - span - span_first // PAIRS) * PAIRS
    if tile_first >= span_end:
        return

    pair = tile_first + tl.arange(0, PAIRS)
    real = pair < span_end
    row, query_head = (pair // SHARING).to(tl.int64), head * SHARING + pair % SHARING
    position = tl.load(positions + row, real, 0)
    given = tl.load(visible_ends + row, pair < span_end * looks_ahead, 0)
    ends = tl.where(given > 0, given, tl.where(real, position + SEES_OWN, 0))
    firsts = tl.where(real, tl.maximum(position - window + 1, first_key), _LAST)
    first, end = tl.min(firsts), tl.max(ends)
    first_block, end_block = first // KEYS, (end + KEYS - 1) // KEYS
    part, parts = tl.program_id(2), tl.num_programs(2)
    if masses is not None:
        share = (tl.maximum(end_block - first_block, 0) + parts - 1) // parts
        first_block += part * share
        end_block = tl.minimum(end_block, first_block + share)

    within = tl.arange(0, COLUMNS)[None, :]
    own = real[:, None] & (within < HEAD)
    query = tl.load(queries + (row * query_stride + query_head * HEAD)[:, None] + within, own, 0.0)
    table = pages + tl.load(page_starts + span * groups + group)
    peak = tl.full([PAIRS], _LOWEST, tl.float32)
    mass = tl.full([PAIRS], 0, tl.float32)
    sums = tl.full([PAIRS, COLUMNS], 0, tl.float32)
    for block in range(first_block, end_block):
        at = block * KEYS + tl.arange(0, KEYS)
        # Other places may hold NaN, or lie in pages that were given back.
        written = (at >= first) & (at < end)
        page = tl.load(table + at // PAGE, written, 0).to(tl.int64)
        place = cache + (page * page_stride + (at % PAGE * 2 * HEADS + head) * SLOT)[:, None]
        wanted = written[:, None] & (within < HEAD)
        keys = tl.load(place + within, wanted, 0.0)
        values = tl.load(place + HEADS * SLOT + within, wanted, 0.0)
        scores = dot(query, tl.trans(keys), tl.full([PAIRS, KEYS], 0, tl.float32)) * scale
        seen = (at[None, :] >= firsts[:, None]) & (at[None, :] < ends[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        sums = dot(weights.to(values.dtype), values, sums * fade[:, None])
        peak = higher

    result = (row * (HEADS * SHARING) + query_head) * parts + part
    mass = tl.where(mass == 0, 1.0, mass)
    tl.store(out + result[:, None] * HEAD + within, sums / mass[:, None], own)
    if masses is not None:
        tl.store(masses + result, peak + tl.log2(mass), real)


@kernel
def merge_parts(
    out, parts, masses, HEADS: tl.constexpr, HEAD: tl.constexpr, PARTS: tl.constexpr,
    GROUP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`masses` are the logarithms of the parts' weights."""
    head = (tl.program_id(1) * GROUP + tl.arange(0, GROUP))[:, None, None]
    result = tl.program_id(0).to(tl.int64) * HEADS + head
    part = result * PARTS + tl.arange(0, PARTS)[None, :, None]
    within = tl.arange(0, COLUMNS)[None, None, :]
    real = (head < HEADS) & (within < HEAD)
    logs = tl.load(masses + part, head < HEADS, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    sums = tl.sum(tl.load(parts + part * HEAD + within, real, 0.0) * weights, 1, keep_dims=True)
    tl.store(out + result * HEAD + within, sums / tl.sum(weights, 1, keep_dims=True), real)


@dataclass(frozen=True, slots=True)
class _Tile:
    pairs: int
    keys: int
    warps: int
    stages: int


def _tile_for(dtype: torch.dtype, columns: int) -> _Tile:
    if dtype == torch.float32:
        return _Tile(16, 32, 4, 2) if columns <= 128 else _Tile(16, 16, 8, 1)
    if columns <= 128:
        return _Tile(64, 64, 4, 3)
    return _Tile(64, 32, 4, 2) if columns == 256 else _Tile(16, 32, 8, 2)


def attend(
    step: DeviceStep,
    cache: CacheMemory,
    layer: KvLayer,
    queries: Tensor,
    scale: float,
    *,
    bidirectional: bool,
    splits: bool,
) -> Tensor:
    """`queries` have the cache's type. With `splits`, the bits depend on the step's size."""
    rows, width = queries.shape
    sharing, rest = divmod(width, layer.heads * layer.head_size)
    if rest or rows != step.rows or layer.head_size > WIDEST_HEAD:
        raise ValueError(
            f"Queries of shape {[rows, width]} cannot attend to {layer.heads} heads of "
            f"{layer.head_size}; expected whole groups of heads, each at most {WIDEST_HEAD} wide."
        )
    heads, columns = layer.heads * sharing, max(power_of_two(layer.head_size), 16)
    share, tile = kv_share(cache, layer), _tile_for(cache.kv_dtype, columns)
    grid = rows * sharing // tile.pairs + step.spans, layer.heads
    looks_ahead = bidirectional and step.visible_ends is not None
    parts = 1
    while splits and parts < MAX_PARTS and 4 * parts * math.prod(grid) <= _WANTED_PROGRAMS:
        parts *= 4
    out = queries.new_empty(rows, width, dtype=torch.float32)
    results, masses = out, None
    if parts > 1:
        results, masses = out.new_empty(rows, width * parts), out.new_empty(rows, heads * parts)
    launch(
        attend_pages,
        (*grid, parts),
        *(results, masses, queries, queries.stride(0), share, share.stride(0), step.positions),
        *(step.visible_ends if looks_ahead else step.positions, step.span_starts),
        *page_tables(step, cache, layer),
        *(scale * math.log2(math.e), layer.window or 2**30, layer.first_key),
        *(int(looks_ahead), step.spans),
        warps=tile.warps,
        stages=tile.stages,
        SEES_OWN=int(layer.sees_own),
        HEADS=layer.heads,
        SHARING=sharing,
        HEAD=layer.head_size,
        SLOT=share.shape[-1],
        PAIRS=tile.pairs,
        KEYS=tile.keys,
        COLUMNS=columns,
    )
    if masses is not None:
        group = max(2048 // (parts * columns), 1)
        launch(
            merge_parts,
            (rows, -(-heads // group)),
            *(out, results, masses),
            HEADS=heads,
            HEAD=layer.head_size,
            PARTS=parts,
            GROUP=group,
            COLUMNS=columns,
        )
    return out
