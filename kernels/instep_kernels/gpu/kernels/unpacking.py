"""Reads a tile of weights in any format, and looks up embeddings.

Triton unpacks in the registers that the tensor cores read only if nothing but loads and constants
goes into a tile. So fields are laid side by side with `tl.join`, where a `tl.arange` of shifts
would send every weight through shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import pick_bytes, upper_half, widen
from instep_kernels.gpu.kernels.launch import kernel, launch, tiles
from instep_kernels.gpu.kernels.weights import LANES, QUANTISED_DEPTH, PackedWeight

_EMBEDDED_ROWS = 16
_LANES = tl.constexpr(LANES)
_WORDS = tl.constexpr(QUANTISED_DEPTH // 32)
"""In a tile's row, for each bit of a code."""
_SMALL = tl.constexpr(2.0**-49)
"""Integer codes unpack to weights times this: a scale with all of 2**149 in it would overflow."""


@triton.jit
def _words(plane, first, COUNT: tl.constexpr):
    """Everything is read as whole words, since Triton prefetches nothing narrower."""
    return tl.load(plane.to(tl.pointer_type(tl.int32)) + first + tl.arange(0, COUNT)[None, :])


@triton.jit
def _interleaved(a, b):
    """Along the columns."""
    return tl.reshape(tl.join(a, b), [a.shape[0], 2 * a.shape[1]])


@triton.jit
def _fields(words, WIDTH: tl.constexpr, BITS: tl.constexpr):
    """Each word's lowest `WIDTH` bits as fields of `BITS`, with the rest still above them."""
    for halving in tl.static_range(1, 4):
        if WIDTH >> halving >= BITS:
            words = _interleaved(words, words >> (WIDTH >> halving))
    return words


@triton.jit
def _code_bytes(plane, step, BITS: tl.constexpr):
    """A plane's codes, spread out to a byte each."""
    words = _words(plane, step * (_WORDS * BITS), _WORDS * BITS)
    return _fields(words, 8, BITS) & (2**BITS - 1) * 0x01010101


@triton.jit
def _level_bytes(picks, halves, FORMAT: tl.constexpr):
    """Four codes' levels. A code's low bits pick from both halves of the table, and its top bit
    picks the half."""
    first = tl.full(picks.shape, FORMAT.levels[0], tl.int32)
    second = tl.full(picks.shape, FORMAT.levels[1], tl.int32)
    third = tl.full(picks.shape, FORMAT.levels[2], tl.int32)
    fourth = tl.full(picks.shape, FORMAT.levels[3], tl.int32)
    return pick_bytes(pick_bytes(first, second, picks), pick_bytes(third, fourth, picks), halves)


@triton.jit
def _levels(words, FORMAT: tl.constexpr):
    """From words of four-bit codes to twice as many, with a level in each byte."""
    picks, halves = words & 0x77777777, (words >> 1) & 0x44444444 | 0x32103210
    return _interleaved(
        _level_bytes(picks, halves, FORMAT),
        _level_bytes(upper_half(picks), upper_half(halves), FORMAT),
    )


@triton.jit
def _code(halves, PLACE: tl.constexpr, FORMAT: tl.constexpr):
    """The code at a place in each half word, as a float32 that is too small by a power of two."""
    if FORMAT.floating:
        # Ampere has no FP8, but its fields fit into those of a float32 2**120 times smaller.
        bits = ((halves << (24 - 8 * PLACE)) >> 4) & ~0x780FFFFF
    else:
        # Left where it lies, a code is a subnormal number, so a mask does all the converting.
        BITS: tl.constexpr = 16 // FORMAT.places
        bits = halves & ((2**BITS - 1) << (BITS * PLACE))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _codes(row, step, FORMAT: tl.constexpr, ROWS: tl.constexpr):
    """[row, group, column]"""
    if FORMAT.high_bits:
        high = _code_bytes(row + FORMAT.high_codes, step, FORMAT.high_bits)
        words = _code_bytes(row, step, FORMAT.low_bits) | (high << FORMAT.low_bits)
    elif FORMAT.low_bits == 2:
        words = _code_bytes(row, step, 2)
    else:
        words = _words(row, step * (_WORDS * FORMAT.low_bits), _WORDS * FORMAT.low_bits)
        if FORMAT.levels is not None:
            words = _levels(words, FORMAT)
    halves = _interleaved(words, upper_half(words))
    even, odd = _code(halves, 0, FORMAT), _code(halves, 1, FORMAT)
    if FORMAT.places == 4:
        even = _interleaved(even, _code(halves, 2, FORMAT))
        odd = _interleaved(odd, _code(halves, 3, FORMAT))
    PAIRS: tl.constexpr = FORMAT.depth // (2 * _LANES * FORMAT.places)
    by_lane = tl.reshape(tl.join(even, odd), [ROWS, _LANES, PAIRS, 2, FORMAT.places])
    in_order = tl.permute(by_lane, 0, 4, 2, 1, 3)
    return tl.reshape(in_order, [ROWS, FORMAT.depth // FORMAT.group, FORMAT.group])


@triton.jit
def _code_units(FORMAT: tl.constexpr, ROWS: tl.constexpr):
    """[row, group]: what makes each group's subnormal codes count in units of `_SMALL`."""
    units = tl.full([ROWS, 1], _SMALL * 2.0**149, tl.float32)
    units = _interleaved(units, units * 2.0**-8)
    if FORMAT.places == 4:
        units = _interleaved(units, units * 2.0**-4)
    GROUPS: tl.constexpr = FORMAT.depth // FORMAT.group
    spread = tl.broadcast_to(units[:, :, None], [ROWS, FORMAT.places, GROUPS // FORMAT.places])
    return tl.reshape(spread, [ROWS, GROUPS])


@triton.jit
def _low_half(words):
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _factors(words):
    return ((_fields(words, 32, 8) << 24) >> 24).to(tl.float32)


@triton.jit
def _for_groups(values):
    """Repeats each column of a block that is longer than a group of 32."""
    for _ in tl.static_range(2):
        if values.shape[1] < 4:
            values = _interleaved(values, values)
    return values


@triton.jit
def _wide_scales(row, step, FORMAT: tl.constexpr):
    COUNT: tl.constexpr = FORMAT.depth // FORMAT.block
    words = _words(row + FORMAT.scales, step * COUNT, COUNT)
    return _for_groups(words.to(tl.float32, bitcast=True))


@triton.jit
def _zero_points(row, step, FORMAT: tl.constexpr):
    COUNT: tl.constexpr = FORMAT.depth // FORMAT.block
    if COUNT == 1:
        words = _words(row + FORMAT.zero_points, step, 1)
    else:
        words = _fields(_words(row + FORMAT.zero_points, step * (COUNT // 2), COUNT // 2), 32, 16)
    return _for_groups(_low_half(words))


@triton.jit
def _matrix_scale(row, FORMAT: tl.constexpr):
    return _words(row + FORMAT.matrix_scale, 0, 1).to(tl.float32, bitcast=True)


@triton.jit
def _group_terms(row, step, FORMAT: tl.constexpr, ROWS: tl.constexpr, EXACT: tl.constexpr):
    """Each group's multiplier and addend, [row, group]. A tile decodes them once."""
    if FORMAT.scale_type == "float32":
        scales = tl.full([ROWS, 4], 1, tl.float32) if EXACT else _wide_scales(row, step, FORMAT)
    elif FORMAT.block < FORMAT.depth:
        COUNT: tl.constexpr = FORMAT.depth // FORMAT.block // (1 if FORMAT.based else 2)
        words = _words(row + FORMAT.scales, step * COUNT, COUNT)
        if not FORMAT.based:
            words = _fields(words, 32, 16)
    else:
        words = _words(row + FORMAT.scales, step // (FORMAT.block // FORMAT.depth), 1)
    if FORMAT.scale_type == "float16":
        scales = _low_half(words)
    elif FORMAT.scale_type == "bfloat16":
        scales = (words << 16).to(tl.float32, bitcast=True)
    if FORMAT.matrix_scale and not EXACT:
        scales *= _matrix_scale(row, FORMAT)
    if FORMAT.based:
        bases = _low_half(words >> 16) * _SMALL
    elif FORMAT.zero_points:
        bases = scales * (_zero_points(row, step, FORMAT) * -_SMALL)
    else:
        bases = scales * (-FORMAT.zero * _SMALL)
    if FORMAT.factors:
        WORDS: tl.constexpr = FORMAT.depth // FORMAT.group // (2 if FORMAT.based else 4)
        factors = _words(row + FORMAT.factors, step * WORDS, WORDS)
        base_factors = factors
        if FORMAT.based:
            factors, base_factors = tl.split(tl.reshape(factors, [ROWS, WORDS // 2, 2]))
        scales, bases = scales * _factors(factors), bases * _factors(base_factors)
    return scales * _code_units(FORMAT, ROWS), bases


@triton.jit
def restored(x, FORMAT: tl.constexpr):
    """Undoes the power of two in what `unpacked` gives, or in a sum of products with it."""
    if FORMAT.low_bits and not FORMAT.floating:
        x *= 1 / _SMALL
    return x


@triton.jit
def unpacked(row, step, FORMAT: tl.constexpr, ROWS: tl.constexpr, EXACT: tl.constexpr = False):
    """From a column of pointers to rows, the `step`th run of `FORMAT.depth` weights of each.

    Floats keep their type. Quantised weights come as float32, and are exact once `restored`.
    With `EXACT`, float32 scales are multiplied in last. Without, they join the group's terms, which
    saves a multiplication for each weight, and rounds a term that has a zero point or two scales.
    """
    DEPTH: tl.constexpr = FORMAT.depth
    if FORMAT.floating:
        scales = _words(row + FORMAT.scales, step, 1).to(tl.float32, bitcast=True)
        weights = tl.reshape(_codes(row, step, FORMAT, ROWS), [ROWS, DEPTH]) * 2.0**120 * scales
    elif FORMAT.low_bits:
        codes = _codes(row, step, FORMAT, ROWS)
        scales, bases = _group_terms(row, step, FORMAT, ROWS, EXACT)
        scales = tl.broadcast_to(scales[:, :, None], codes.shape)
        bases = tl.broadcast_to(bases[:, :, None], codes.shape)
        # The product is exact, so this rounds as a product and a sum would.
        weights = tl.fma(codes, scales, bases)
        if EXACT and FORMAT.scale_type == "float32":
            weights *= _wide_scales(row, step, FORMAT)[:, :, None]
        if EXACT and FORMAT.matrix_scale:
            weights *= _matrix_scale(row, FORMAT)[:, :, None]
        weights = tl.reshape(weights, [ROWS, DEPTH])
    else:
        column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        if FORMAT.inputs % DEPTH:
            weights = tl.load(row + column, column < FORMAT.inputs, 0.0)
        else:
            weights = tl.load(row + column)
    return weights


@kernel
def look_up(out, table, tokens, first, count, rows, FORMAT: tl.constexpr, ROWS: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    entry = tl.load(tokens + row, row < rows, 0).to(tl.int64) - first
    known = (entry >= 0) & (entry < count)
    step = tl.program_id(1)
    tile = unpacked(table + tl.where(known, entry, 0) * FORMAT.stride, step, FORMAT, ROWS, True)
    values = restored(widen(tile), FORMAT)
    column = step * FORMAT.depth + tl.arange(0, FORMAT.depth)[None, :]
    real = (row < rows) & (column < FORMAT.inputs)
    tl.store(out + row * FORMAT.inputs + column, tl.where(known, values, 0.0), real)


def embed(table: PackedWeight, tokens: Tensor, first: int) -> Tensor:
    if table.order is not None:
        raise ValueError("An embedding's columns cannot be permuted.")
    rows = len(tokens)
    out = tokens.new_empty(rows, table.inputs, dtype=torch.float32)
    grid = tiles(rows, _EMBEDDED_ROWS), tiles(table.inputs, table.format.depth)
    arguments = out, table.data, tokens, first, table.outputs, rows
    launch(look_up, grid, *arguments, FORMAT=table.format, ROWS=_EMBEDDED_ROWS)
    return out
