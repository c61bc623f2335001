"""Where each rank's bytes lie in a block, which is laid out as one rank would hold it."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from instep_kernels.cache_layers import (
    PAGE_TOKENS,
    CacheArray,
    CacheLayer,
    KvLayer,
    Share,
    StateLayer,
)
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_transfer.blanking import Positions, layer_positions
from instep_workers.kv_transfer.blocks import BLOCK_TOKENS, STATE, BlockFormat, Part

LAYOUT_VERSION = 1
"""Raise it when any back end changes the order of the bytes in a page or a slot."""


class PlacedArray(NamedTuple):
    """An array of one rank, whose offset counts from the start of its page or slot."""

    group: int | None
    """None in a recurrent slot."""
    array: CacheArray
    positions: Positions | None = None
    """For a page's array, the `Positions` of any one of its columns, as [row, 1, byte]."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Strip:
    """`rows` runs of `width` bytes, in a rank's page or slot and in a block's record of it."""

    column: int
    """The index of its cache group among those of its part."""
    own_offset: int
    own_stride: int
    offset: int
    stride: int
    rows: int
    width: int


RankStrips = dict[int, list[Strip]]
"""One rank's strips, by part."""


def placed_arrays(
    layers: Sequence[CacheLayer], layout: CacheLayout, backend_kind: str
) -> list[PlacedArray]:
    """In the model's order. `backend_kind` is `cpu`, `reference`, or else a GPU's."""
    placed = []
    for layer in layers:
        if isinstance(layer, StateLayer):
            chunked = backend_kind not in ("cpu", "reference")
            start = layout.state_offsets[layer]
            arrays = (layer.chunked_arrays if chunked else ()) or layer.arrays
            for array in arrays or [CacheArray(0, 1, layer.slot_bytes, Share.all(1))]:
                placed.append(PlacedArray(None, replace(array, offset=start + array.offset)))
            continue
        place, size = layout.kv_places[layer], layer.page_bytes(layout.kv_dtype)
        rows, share = 1, Share.all(1)
        if isinstance(layer, KvLayer) and layer.share:
            head_major = backend_kind == "cpu" or not layout.kv_dtype.is_floating_point
            rows, share = 1 if head_major else PAGE_TOKENS * layer.sides, layer.share
        array = CacheArray(place.offset, rows, size // rows // share.held, share)
        positions = layer_positions(layer, layout.kv_dtype, on_cpu=backend_kind == "cpu")
        column = positions.reshape(rows, share.held, -1)[:, :1].copy()
        placed.append(PlacedArray(place.group, array, column))
    return placed


def plan_blocks(
    stages: Sequence[Sequence[int]],
    arrays: Sequence[Sequence[PlacedArray]],
    windows: Sequence[int | None],
    contents: object,
) -> tuple[BlockFormat, list[RankStrips]]:
    """`stages` has the ranks of each, first to last, and `arrays` those of each rank.

    `contents` names what fills the pages beside the model itself, such as a draft head.
    """
    kinds = sorted(set(windows), key=lambda window: window or 0)
    groups = [tuple(g for g, window in enumerate(windows) if window == kind) for kind in kinds]
    sizes: dict[int, int] = defaultdict(int)
    shapes, open_chunks = [], []
    positions = [bytearray() for _ in kinds]
    strips: list[RankStrips] = [defaultdict(list) for _ in arrays]
    for ranks in stages:
        for pieces in zip(*(arrays[rank] for rank in ranks), strict=True):
            group, first, one_column = pieces[0]
            part = STATE if group is None else kinds.index(windows[group])
            for rank, (group, array, _) in zip(ranks, pieces, strict=True):
                column = 0 if group is None else groups[part].index(group)
                for strip in _strips(array, column, sizes[part]):
                    _append(strips[rank][part], strip)
            start, row_bytes = sizes[part], first.share.count * first.unit_bytes
            sizes[part] += first.rows * row_bytes
            if first.open_chunk:
                open_chunks.append(range(start, sizes[part], row_bytes))
            shapes.append((part, first.rows, first.share.count, first.unit_bytes))
            if one_column is not None:
                positions[part] += one_column.repeat(first.share.count, axis=1).tobytes()
    described = repr((LAYOUT_VERSION, BLOCK_TOKENS, kinds, shapes, contents))
    block_format = BlockFormat(
        layout_id=hashlib.sha256(described.encode()).hexdigest()[:16],
        parts=tuple(
            Part(kind, groups[part], sizes[part], bytes(positions[part]))
            for part, kind in enumerate(kinds)
        ),
        state_bytes=sizes[STATE],
        open_chunks=tuple(open_chunks),
    )
    return block_format, [dict(own) for own in strips]


def _strips(array: CacheArray, column: int, offset: int) -> list[Strip]:
    unit, share, rows = array.unit_bytes, array.share, array.rows
    if share.held == share.count:
        unit, share, rows = unit * share.count * rows, Share.all(1), 1
    found, own_offset = [], array.offset
    for run in share.own:
        strip = Strip(
            column=column,
            own_offset=own_offset,
            own_stride=share.held * unit,
            offset=offset + run.start * unit,
            stride=share.count * unit,
            rows=rows,
            width=len(run) * unit,
        )
        found.append(strip)
        own_offset += strip.width
    return found


def _append(strips: list[Strip], strip: Strip) -> None:
    """Joins neighbours, so that a lone rank copies each page at once."""
    if strips and (last := strips[-1]).rows == strip.rows == 1:
        ends = last.column, last.own_offset + last.width, last.offset + last.width
        if ends == (strip.column, strip.own_offset, strip.offset):
            strips[-1] = replace(last, width=last.width + strip.width)
            return
    strips.append(strip)
