"""Reads every kind of `Blocks` into one form, in torch and on any device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from instep_kernels.quantization.blocks import FP8_BLOCK_BYTES, FP8_BLOCK_WEIGHTS, FP8_KIND


@dataclass(frozen=True, slots=True)
class Codes:
    """A quantised matrix, split into integer codes and their scales.

    A weight is `scale * factor * (code - zero) + base * base_factor`.

    Each part has a row for each output. A block of weights shares a scale and a base, and a group
    within it shares the factors. Missing factors are one, and missing bases zero.
    """

    codes: Tensor
    """uint8"""
    scales: Tensor
    bases: Tensor | None = None
    factors: Tensor | None = None
    base_factors: Tensor | None = None
    """Both int8."""


@dataclass(frozen=True, slots=True)
class Scheme:
    """One quantisation format: its sizes, and how to read a block."""

    read: Callable[[Tensor], Codes]
    """From a row of bytes for each block, to parts with a row for each block."""
    block_bytes: int
    block: int
    group: int
    bits: int
    zero: int = 0
    floating: bool = False
    """Whether a code is a float8_e4m3fn."""


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest fields, then their next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.reshape(len(packed), -1, 1, run) >> shifts).flatten(1) & ((1 << bits) - 1)


def _view(packed: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    return packed.clone(memory_format=torch.contiguous_format).view(dtype)


def _q8(blocks: Tensor) -> Codes:
    return Codes(blocks[:, 2:] ^ 128, _view(blocks[:, :2]))


def _small(*, based: bool, fifth_bit: bool) -> Callable[[Tensor], Codes]:
    def read(blocks: Tensor) -> Codes:
        codes = _fields(blocks[:, -16:], 4, 16)
        if fifth_bit:
            codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
        return Codes(codes, _view(blocks[:, :2]), _view(blocks[:, 2:4]) if based else None)

    return read


def _large(*, fifth_bit: bool) -> Callable[[Tensor], Codes]:
    def read(blocks: Tensor) -> Codes:
        codes = _fields(blocks[:, -128:], 4, 32)
        if fifth_bit:
            codes |= _fields(blocks[:, 16:48], 1, 32) << 4
        # Six bits each. The last four of each kind lie in two pieces.
        first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
        factors, base_factors = (
            torch.cat([whole & 63, low | (whole >> 6 << 4)], 1).view(torch.int8)
            for whole, low in ((first, rest & 15), (second, rest >> 4))
        )
        return Codes(codes, _view(blocks[:, :2]), -_view(blocks[:, 2:4]), factors, base_factors)

    return read


def _q6(blocks: Tensor) -> Codes:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Codes(codes, _view(blocks[:, 208:]), factors=_view(blocks[:, 192:208], torch.int8))


def _fp8(blocks: Tensor) -> Codes:
    return Codes(blocks[:, 4:], _view(blocks[:, :4], torch.float32))


SCHEMES = {
    "Q8_0": Scheme(_q8, 34, 32, 32, 8, zero=128),
    "Q4_0": Scheme(_small(based=False, fifth_bit=False), 18, 32, 32, 4, zero=8),
    "Q4_1": Scheme(_small(based=True, fifth_bit=False), 20, 32, 32, 4),
    "Q5_0": Scheme(_small(based=False, fifth_bit=True), 22, 32, 32, 5, zero=16),
    "Q5_1": Scheme(_small(based=True, fifth_bit=True), 24, 32, 32, 5),
    "Q4_K": Scheme(_large(fifth_bit=False), 144, 256, 32, 4),
    "Q5_K": Scheme(_large(fifth_bit=True), 176, 256, 32, 5),
    "Q6_K": Scheme(_q6, 210, 256, 16, 6, zero=32),
    FP8_KIND: Scheme(_fp8, FP8_BLOCK_BYTES, FP8_BLOCK_WEIGHTS, FP8_BLOCK_WEIGHTS, 8, floating=True),
}


def read_blocks(scheme: Scheme, rows: Tensor) -> Codes:
    found = scheme.read(rows.reshape(-1, scheme.block_bytes))
    optional = found.bases, found.factors, found.base_factors
    return Codes(
        found.codes.reshape(len(rows), -1),
        found.scales.reshape(len(rows), -1),
        *(None if part is None else part.reshape(len(rows), -1) for part in optional),
    )


def quantize_q8(weight: Tensor) -> Codes:
    """To Q8_0, with ties away from zero."""
    padded = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % 32))
    blocks = padded.reshape(len(weight), -1, 32)
    peaks = blocks.abs().amax(-1, keepdim=True)
    # A GPU would multiply by the reciprocal of a plain number.
    scales = peaks / torch.full_like(peaks, 127)
    scaled = (blocks * (1 / scales)).nan_to_num(0, 0, 0).double()
    whole = (scaled + 0.5 * scaled.sign()).trunc()
    return Codes((whole + 128).to(torch.uint8).flatten(1), scales.half().flatten(1))


def to_floats(scheme: Scheme, parts: Codes) -> Tensor:
    def spread(values: Tensor, factors: Tensor | None) -> Tensor:
        each = values.float().repeat_interleave(scheme.block, 1)
        return each if factors is None else each * factors.repeat_interleave(scheme.group, 1)

    codes = parts.codes.view(torch.float8_e4m3fn) if scheme.floating else parts.codes
    weights = spread(parts.scales, parts.factors) * (codes.float() - scheme.zero)
    return weights if parts.bases is None else weights + spread(parts.bases, parts.base_factors)
