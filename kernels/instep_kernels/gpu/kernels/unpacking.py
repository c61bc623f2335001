"""Reads a tile of weights in any format, and looks up embeddings."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import widen
from instep_kernels.gpu.kernels.launch import kernel, launch, tiles
from instep_kernels.gpu.kernels.weights import PackedWeight

_EMBEDDED_ROWS = 16


@triton.jit
def _codes(plane, start, BITS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    SHARING: tl.constexpr = 8 // BITS
    packed = tl.load(plane + start // SHARING + tl.arange(0, DEPTH // SHARING)[None, :])
    codes = packed.to(tl.int32)
    if SHARING > 1:
        codes = (codes[:, :, None] >> (tl.arange(0, SHARING) * BITS)[None, None, :]) & (2**BITS - 1)
    return tl.reshape(codes, [ROWS, DEPTH])


@triton.jit
def _signed(plane, index, BITS: tl.constexpr):
    """Read as whole words, since Triton prefetches nothing narrower."""
    SHARING: tl.constexpr = 32 // BITS
    words = tl.load(plane.to(tl.pointer_type(tl.int32)) + index // SHARING)
    return words << (32 - BITS - index % SHARING * BITS) >> (32 - BITS)


@triton.jit
def _group_terms(row, start, TERMS: tl.constexpr, FACTORS: tl.constexpr, FORMAT: tl.constexpr):
    group = (start // FORMAT.group + tl.arange(0, FORMAT.depth // FORMAT.group))[None, :]
    block = group // (FORMAT.block // FORMAT.group)
    if FORMAT.floating:
        terms = _signed(row + TERMS, block, 32).to(tl.float32, bitcast=True)
    else:
        halves = _signed(row + TERMS, block, 16).to(tl.int16)
        terms = halves.to(tl.float16, bitcast=True).to(tl.float32)
    if FACTORS:
        terms *= _signed(row + FACTORS, group, 8).to(tl.float32)
    return terms[:, :, None]


@triton.jit
def unpacked(row, start, FORMAT: tl.constexpr, ROWS: tl.constexpr):
    """From a column of pointers to rows, the next `FORMAT.depth` weights of each.

    Floats keep their type. Quantised weights come as float32, with their exact values.
    """
    DEPTH: tl.constexpr = FORMAT.depth
    if FORMAT.low_bits:
        start = tl.multiple_of(start, DEPTH)
        codes = _codes(row, start, FORMAT.low_bits, ROWS, DEPTH)
        if FORMAT.high_bits:
            high = _codes(row + FORMAT.high_codes, start, FORMAT.high_bits, ROWS, DEPTH)
            codes |= high << FORMAT.low_bits
        if FORMAT.floating:
            # Ampere has no FP8, but its fields fit into those of a float16 256 times smaller.
            halves = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.int16)
            values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            # Into the mantissa of 2**23, which is several times faster than a conversion.
            values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + FORMAT.zero)
        values = tl.reshape(values, [ROWS, DEPTH // FORMAT.group, FORMAT.group])
        values *= _group_terms(row, start, FORMAT.scales, FORMAT.factors, FORMAT)
        if FORMAT.bases:
            values += _group_terms(row, start, FORMAT.bases, FORMAT.base_factors, FORMAT)
        weights = tl.reshape(values, [ROWS, DEPTH])
    else:
        column = start + tl.arange(0, DEPTH)[None, :]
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
    start = tl.program_id(1) * FORMAT.depth
    values = widen(unpacked(table + tl.where(known, entry, 0) * FORMAT.stride, start, FORMAT, ROWS))
    column = start + tl.arange(0, FORMAT.depth)[None, :]
    real = (row < rows) & (column < FORMAT.inputs)
    tl.store(out + row * FORMAT.inputs + column, tl.where(known, values, 0.0), real)


def embed(table: PackedWeight, tokens: Tensor, first: int) -> Tensor:
    rows = len(tokens)
    out = tokens.new_empty(rows, table.inputs, dtype=torch.float32)
    grid = tiles(rows, _EMBEDDED_ROWS), tiles(table.inputs, table.format.depth)
    arguments = out, table.data, tokens, first, table.outputs, rows
    launch(look_up, grid, *arguments, FORMAT=table.format, ROWS=_EMBEDDED_ROWS)
    return out
