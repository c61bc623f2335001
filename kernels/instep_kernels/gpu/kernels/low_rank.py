"""Low-rank updates (LoRA) by the adapter that each row names.

The kernels find a row's factors and rank in a directory on the device, so a captured graph serves
whatever adapters come later. A program takes the rows of a tile that follow its own with the same
slot, and a row that another program takes has none. Inputs are cut into segments by their number
alone, and the segments are added in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import dot, narrow
from instep_kernels.gpu.kernels.launch import kernel, launch, tiles
from instep_kernels.low_rank import MAX_RANK, Site

RANK_STEP = 16
"""Ranks are padded with zeros to a multiple of this."""
FIELDS = 6
"""Of an int64 entry of the directory: the padded rank, which is zero for no update; the addresses
of `down` as [rank, input], of `up` as [output, rank] and of any gains and offsets; the scale's
bits; and a spare, which keeps entries aligned."""

_RANKS = tl.constexpr(RANK_STEP)
_MAX_RANK = tl.constexpr(MAX_RANK)
_ROWS = tl.constexpr(16)
_DEPTH = 64
_OUTPUTS = 128
_SHORTEST_SEGMENT = 512
_MOST_SEGMENTS = 8
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _own_rows(slots, entries, slot_stride, rows):
    """This program's rows, which of them are real, their entry, and its rank or else zero."""
    first = tl.program_id(0)
    slot = tl.load(slots + first)
    leads = (slot >= 0) & (tl.load(slots + first - 1, first % _ROWS > 0, -1) != slot)
    row = first + tl.arange(0, _ROWS)
    in_tile = (row < rows) & (row // _ROWS == first // _ROWS)
    others = tl.load(slots + row, in_tile, -1) != slot
    real = row < tl.min(tl.where(others, row, first + _ROWS), 0)
    entry = entries + tl.maximum(slot, 0).to(tl.int64) * slot_stride
    return row.to(tl.int64), real, entry, tl.load(entry, leads, 0).to(tl.int32)


@triton.jit
def _pointer(field, TYPE: tl.constexpr):
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(TYPE)), 16)


@kernel
def shrink_rows(
    kept, x, slots, entries, slot_stride, rows,
    X_STRIDE: tl.constexpr, INPUTS: tl.constexpr, SEGMENTS: tl.constexpr, STEPS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """Keeps one segment of `x @ down.T`, as [row, segment, rank]."""
    row, real, entry, rank = _own_rows(slots, entries, slot_stride, rows)
    segment = tl.program_id(1)
    for start in range(0, rank, _RANKS):
        down, own = _pointer(entry + 1, x.dtype.element_ty), start + tl.arange(0, _RANKS)
        sums = tl.full([_RANKS, _ROWS], 0, tl.float32)
        for step in range(STEPS):
            column = ((segment * STEPS + step) * DEPTH + tl.arange(0, DEPTH))[None, :]
            wanted = column < INPUTS
            tile = tl.load(x + row[:, None] * X_STRIDE + column, real[:, None] & wanted, 0.0)
            weights = tl.load(down + own[:, None] * INPUTS + column, wanted, 0.0)
            sums = dot(weights, tl.trans(tile), sums)
        place = kept + (row[None, :] * SEGMENTS + segment) * _MAX_RANK + own[:, None]
        tl.store(place, sums, real[None, :])


@kernel
def expand_rows(
    y, kept, tokens, slots, entries, slot_stride, first_token, rows,
    Y_STRIDE: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, TYPE: tl.constexpr,
    SEGMENTS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Updates a tile of `y` from what was kept, or in a lookup from its tokens' part of `down`."""
    row, real, entry, rank = _own_rows(slots, entries, slot_stride, rows)
    if rank > 0:
        if tokens is not None:
            token = tl.load(tokens + row, real, 0) - first_token
            real &= (token >= 0) & (token < INPUTS)
        output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
        up, rank = _pointer(entry + 2, TYPE), tl.multiple_of(rank, _RANKS)
        sums = tl.full([OUTPUTS, _ROWS], 0, tl.float32)
        for start in range(0, rank, _RANKS):
            own = (start + tl.arange(0, _RANKS))[None, :]
            if tokens is not None:
                column = _pointer(entry + 1, TYPE) + own * INPUTS + token[:, None]
                tile = tl.load(column, real[:, None], 0.0)
            else:
                first = kept + row[:, None] * (SEGMENTS * _MAX_RANK) + own
                total = tl.load(first, real[:, None], 0.0)
                for segment in tl.static_range(1, SEGMENTS):
                    total += tl.load(first + segment * _MAX_RANK, real[:, None], 0.0)
                tile = narrow(total, TYPE)
            weights = tl.load(up + output * rank + own, output < WIDTH, 0.0)
            sums = dot(weights, tl.trans(tile), sums)
        place, wanted = y + row[None, :] * Y_STRIDE + output, real[None, :] & (output < WIDTH)
        scale = tl.load(entry + 4).to(tl.int32).to(tl.float32, bitcast=True)
        values = tl.load(place, wanted) + sums * scale
        if tl.load(entry + 3) != 0:
            gains = _pointer(entry + 3, tl.float32) + output
            values = values * tl.load(gains, output < WIDTH) + tl.load(
                gains + WIDTH, output < WIDTH
            )
        tl.store(place, values, wanted)


def add_low_rank(directory: Tensor, slots: Tensor, site: Site, x: Tensor, y: Tensor) -> Tensor:
    """In place. `x` is of the site's operand type, or is a lookup's tokens."""
    rows, entries = len(y), (slots, directory[0, site.index], directory.stride(0))
    segments, kept, tokens = 1, None, None
    if site.first_token is None:
        segments = min(tiles(site.inputs, _SHORTEST_SEGMENT), _MOST_SEGMENTS)
        kept = y.new_empty(rows, segments, MAX_RANK)
        launch(
            shrink_rows,
            (rows, segments),
            *(kept, x, *entries, rows),
            X_STRIDE=x.stride(0),
            INPUTS=site.inputs,
            SEGMENTS=segments,
            STEPS=tiles(site.inputs, segments * _DEPTH),
            DEPTH=_DEPTH,
        )
    else:
        tokens = x
    launch(
        expand_rows,
        (rows, tiles(site.outputs, _OUTPUTS)),
        *(y, kept, tokens, *entries, site.first_token or 0, rows),
        Y_STRIDE=y.stride(0),
        INPUTS=site.inputs,
        WIDTH=site.outputs,
        TYPE=_TYPES[site.matrix.operand],
        SEGMENTS=segments,
        OUTPUTS=_OUTPUTS,
    )
    return y
