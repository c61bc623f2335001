"""Reads every kind of `Blocks` into one form, in torch and on any device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from instep_kernels.quantization.blocks import (
    FP8_BLOCK_BYTES,
    FP8_BLOCK_WEIGHTS,
    FP8_KIND,
    INTEGER_KINDS,
    IntegerFormat,
)

_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
# Doubled, which makes them integers. Their scales are halved.
_E2M1_LEVELS = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12


@dataclass(frozen=True, slots=True)
class Codes:
    """A quantised matrix, split into integer codes and their scales.

    A weight is `scale * factor * (code - zero) + base * base_factor`, where a scheme with
    `levels` first replaces the code by its level.

    Each part has a row for each output. A block of weights shares a scale and a base, and a group
    within it shares the factors. Missing factors are one, and missing bases zero. NVFP4 has a
    scale for each group.
    """

    codes: Tensor
    """uint8"""
    scales: Tensor
    bases: Tensor | None = None
    factors: Tensor | None = None
    base_factors: Tensor | None = None
    """Both int8."""
    zeros: Tensor | None = None
    """float16. Each block's own zero, in place of the scheme's."""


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
    levels: tuple[int, ...] = ()
    """What each code stands for, if the steps between them are uneven."""
    widening: int = 0
    """The bytes that a block gains in a back end, which stores scales in wider types."""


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


def _q2(blocks: Tensor) -> Codes:
    both = blocks[:, :16]
    factors = (both & 15).view(torch.int8), (both >> 4).view(torch.int8)
    codes = _fields(blocks[:, 16:80], 2, 32)
    return Codes(codes, _view(blocks[:, 80:82]), -_view(blocks[:, 82:]), *factors)


def _q3(blocks: Tensor) -> Codes:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    factors = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Codes(codes, _view(blocks[:, 108:]), factors=factors.view(torch.int8) - 32)


def _iq4_xs(blocks: Tensor) -> Codes:
    factors = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    codes = _fields(blocks[:, 8:], 4, 16)
    return Codes(codes, _view(blocks[:, :2]), factors=factors.view(torch.int8) - 32)


def _mxfp4(blocks: Tensor) -> Codes:
    # The bits of 2 ** (exponent - 128) as a bfloat16, of which the two smallest are subnormal.
    exponents = blocks[:, :1].short()
    bits = torch.where(exponents < 2, (exponents + 1) << 5, (exponents - 1) << 7)
    return Codes(_fields(blocks[:, 1:], 4, 16), bits.view(torch.bfloat16))


def _nvfp4(blocks: Tensor) -> Codes:
    # Unsigned E4M3, whose fields fit into those of a float16 2**8 times smaller. NaN is zero.
    scales = blocks[:, :4].short()
    bits = torch.where(scales == 0x7F, 0, (scales & 0x7F) << 7)
    return Codes(_fields(blocks[:, 4:], 4, 8), bits.view(torch.float16) * 2**7)


def _integers(form: IntegerFormat) -> Scheme:
    start = 6 if form.zero_points else 4

    def read(blocks: Tensor) -> Codes:
        codes = _fields(blocks[:, start:], 4, 16) if form.bits == 4 else blocks[:, start:]
        zeros = _view(blocks[:, 4:6]) if form.zero_points else None
        return Codes(codes, _view(blocks[:, :4], torch.float32), zeros=zeros)

    size, zero = start + form.block * form.bits // 8, 2 ** (form.bits - 1)
    return Scheme(read, size, form.block, form.block, form.bits, zero)


def _fp8(blocks: Tensor) -> Codes:
    return Codes(blocks[:, 4:], _view(blocks[:, :4], torch.float32))


SCHEMES = {
    "Q8_0": Scheme(_q8, 34, 32, 32, 8, zero=128),
    "Q4_0": Scheme(_small(based=False, fifth_bit=False), 18, 32, 32, 4, zero=8),
    "Q4_1": Scheme(_small(based=True, fifth_bit=False), 20, 32, 32, 4),
    "Q5_0": Scheme(_small(based=False, fifth_bit=True), 22, 32, 32, 5, zero=16),
    "Q5_1": Scheme(_small(based=True, fifth_bit=True), 24, 32, 32, 5),
    "Q4_K": Scheme(_large(fifth_bit=False), 144, 256, 32, 4, widening=4),
    "Q5_K": Scheme(_large(fifth_bit=True), 176, 256, 32, 5, widening=4),
    "Q6_K": Scheme(_q6, 210, 256, 16, 6, zero=32),
    "Q2_K": Scheme(_q2, 84, 256, 16, 2, widening=16),
    "Q3_K": Scheme(_q3, 110, 256, 16, 3, zero=4, widening=4),
    "IQ4_NL": Scheme(_small(based=False, fifth_bit=False), 18, 32, 32, 4, levels=_IQ4_LEVELS),
    "IQ4_XS": Scheme(_iq4_xs, 136, 256, 32, 4, levels=_IQ4_LEVELS, widening=2),
    "MXFP4": Scheme(_mxfp4, 17, 32, 32, 4, levels=_E2M1_LEVELS, widening=1),
    "NVFP4": Scheme(_nvfp4, 36, 64, 16, 4, levels=_E2M1_LEVELS, widening=4),
    **{kind: _integers(form) for kind, form in INTEGER_KINDS.items()},
    FP8_KIND: Scheme(_fp8, FP8_BLOCK_BYTES, FP8_BLOCK_WEIGHTS, FP8_BLOCK_WEIGHTS, 8, floating=True),
}


def read_blocks(scheme: Scheme, rows: Tensor) -> Codes:
    found = scheme.read(rows.reshape(-1, scheme.block_bytes))
    optional = found.bases, found.factors, found.base_factors, found.zeros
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
        each = values.float().repeat_interleave(parts.codes.shape[1] // values.shape[1], 1)
        return each if factors is None else each * factors.repeat_interleave(scheme.group, 1)

    codes = parts.codes.view(torch.float8_e4m3fn) if scheme.floating else parts.codes
    if scheme.levels:
        codes = torch.tensor(scheme.levels, device=codes.device)[codes.int()]
    zeros = scheme.zero if parts.zeros is None else spread(parts.zeros, None)
    weights = spread(parts.scales, parts.factors) * (codes.float() - zeros)
    return weights if parts.bases is None else weights + spread(parts.bases, parts.base_factors)
