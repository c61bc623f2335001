"""Weights as they lie on the GPU.

A quantised row keeps its codes and scales, but sorts them into planes, so that one kernel reads
every kind with wide, aligned loads. Within a tile the codes are sorted by the thread that hands
them to the tensor cores, so that unpacking moves nothing between threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep_core.config import Quantization
from instep_kernels.gpu.kernels.launch import tiles
from instep_kernels.quantization.blocks import SCALED_KIND, Blocks
from instep_kernels.quantization.codes import SCHEMES, Codes, Scheme, quantize_q8, read_blocks

LANES = 4
"""How many threads share a row of a tensor core's left operand. They take pairs in turn."""
QUANTISED_DEPTH = 128

_LEVEL_ZERO = 128
_ALIGNMENT = 16
_POOL_ALIGNMENT = 256
WEIGHTS_AT_ONCE = 1 << 24


@dataclass(frozen=True, slots=True)
class Format:
    """A packed weight's layout, which a kernel is compiled for. The terms are those of `Codes`."""

    inputs: int
    depth: int
    """How many inputs a kernel takes at a time."""
    stride: int
    """From row to row, in elements."""
    low_bits: int = 0
    """Of a code, at the start of the row. Zero for floats."""
    high_bits: int = 0
    places: int = 0
    """How many codes share a half word, once the two planes are put together."""
    zero: int = 0
    floating: bool = False
    based: bool = False
    levels: tuple[int, ...] | None = None
    """Four words, with a byte for each code: its level plus `zero`."""
    scale_type: str = ""
    block: int = 0
    """How many weights share a scale."""
    group: int = 0
    # Where each plane starts in a row, or zero if there is none.
    high_codes: int = 0
    scales: int = 0
    """Each is followed by its base, if it has one."""
    factors: int = 0
    """If there are bases, each four are followed by those of their bases."""
    zero_points: int = 0
    matrix_scale: int = 0
    """Every row repeats it, so that matrices with different scales can share a launch."""


@dataclass(frozen=True, slots=True, eq=False)
class PackedWeight:
    """A weight matrix and its bias, in the layout that the kernels read."""

    data: Tensor
    """A row for each output: floats, or uint8 planes."""
    bias: Tensor | None
    format: Format
    described: bool = False
    """Whether the device's copy engine (TMA) can load its tiles, through a tensor descriptor."""
    order: Tensor | None = None
    """int32. The input that each column multiplies, if they are permuted."""
    stacks: dict[Any, Any] = field(default_factory=dict)
    """The address tables of the matmuls that start with this weight."""

    @property
    def outputs(self) -> int:
        return len(self.data)

    @property
    def inputs(self) -> int:
        return self.format.inputs

    @property
    def operand(self) -> torch.dtype:
        """What both sides of a matmul are rounded to."""
        return torch.bfloat16 if self.format.low_bits else self.data.dtype


def pack(
    weight: Tensor | Blocks,
    bias: Tensor | None,
    quantize: Quantization | None,
    device: torch.device,
    capability: tuple[int, int] | None,
) -> PackedWeight:
    outputs, inputs = weight.shape
    if bias is not None:
        if bias.numel() != outputs:
            raise ValueError(f"A weight with {outputs} outputs has {bias.numel()} biases.")
        bias = bias.detach().reshape(-1).to(device, torch.float32, copy=True)
    if isinstance(weight, Blocks):
        scheme, rows = SCHEMES[weight.kind], weight.rows
        if inputs % scheme.block or rows.shape[1] != inputs // scheme.block * scheme.block_bytes:
            raise ValueError(
                f"Rows of {rows.shape[1]} bytes are not {inputs} {weight.kind} weights."
            )
        return _quantised(
            scheme,
            weight.shape,
            bias,
            lambda some: read_blocks(scheme, torch.from_numpy(rows[some].copy()).to(device)),
            weight.scale if weight.kind == SCALED_KIND else None,
        )
    floats = weight.detach()
    if quantize:
        return _quantised(
            SCHEMES["Q8_0"],
            (outputs, inputs),
            bias,
            lambda some: quantize_q8(floats[some].to(device)),
        )
    data = torch.empty(outputs, inputs, dtype=floats.dtype, device=device).copy_(floats)
    if data.dtype == torch.float32:
        return PackedWeight(data, bias, Format(inputs, 32, inputs))
    hopper = capability is not None and capability[0] == 9
    aligned = inputs * data.itemsize % _ALIGNMENT == 0
    return PackedWeight(data, bias, Format(inputs, 64, inputs), hopper and aligned)


def pooled(weights: Sequence[PackedWeight]) -> list[PackedWeight]:
    """Copies in one allocation. Torch cuts those of 1 to 10 MiB from segments of 20 MiB, whose
    ends go to waste."""
    sizes = [tiles(each.data.nbytes, _POOL_ALIGNMENT) * _POOL_ALIGNMENT for each in weights]
    pool = torch.empty(sum(sizes), dtype=torch.uint8, device=weights[0].data.device)
    copies = []
    for weight, place in zip(weights, pool.split(sizes), strict=True):
        data = place[: weight.data.nbytes].view(weight.data.dtype).view(weight.data.shape)
        copies.append(replace(weight, data=data.copy_(weight.data), stacks={}))
    return copies


def _quantised(
    scheme: Scheme,
    shape: tuple[int, int],
    bias: Tensor | None,
    read: Callable[[slice], Codes],
    matrix_scale: float | None = None,
) -> PackedWeight:
    outputs, inputs = shape
    sample = read(slice(0, 1))
    starts, stride, padded = {}, 0, tiles(inputs, QUANTISED_DEPTH) * QUANTISED_DEPTH
    for name, plane in _planes(scheme, sample).items():
        # Zeros fill the last tile.
        covered = padded if name.endswith("codes") else sample.codes.shape[1]
        starts[name] = stride
        stride += tiles(plane.shape[1] * padded // covered, _ALIGNMENT) * _ALIGNMENT
    if matrix_scale is not None:
        starts["matrix_scale"], stride = stride, stride + _ALIGNMENT
    data = sample.codes.new_zeros(outputs, stride)
    if matrix_scale is not None:
        data.view(torch.float32)[:, starts["matrix_scale"] // 4] = matrix_scale
    at_once = max(WEIGHTS_AT_ONCE // inputs, 1)
    for first in range(0, outputs, at_once):
        some = slice(first, first + at_once)
        for name, plane in _planes(scheme, read(some)).items():
            data[some, starts[name] : starts[name] + plane.shape[1]] = plane
    del starts["low_codes"]
    low_bits, high_bits = _plane_bits(scheme)
    levels = (np.array(scheme.levels) + _LEVEL_ZERO).astype(np.uint8).view("<i4")
    layout = Format(
        inputs=inputs,
        depth=QUANTISED_DEPTH,
        stride=stride,
        low_bits=low_bits,
        high_bits=high_bits,
        places=_places(scheme),
        zero=_LEVEL_ZERO if scheme.levels else scheme.zero,
        floating=scheme.floating,
        based=sample.bases is not None,
        levels=tuple(levels.tolist()) or None,
        scale_type=str(sample.scales.dtype).removeprefix("torch."),
        block=sample.codes.shape[1] // sample.scales.shape[1],
        group=scheme.group if scheme.floating else min(scheme.group, 32),
        **starts,
    )
    return PackedWeight(data, bias, layout)


def _plane_bits(scheme: Scheme) -> tuple[int, int]:
    """Of a code's low and high planes."""
    low_bits = max(bits for bits in (2, 4, 8) if bits <= scheme.bits)
    return low_bits, scheme.bits - low_bits


def _planes(scheme: Scheme, parts: Codes) -> dict[str, Tensor]:
    low_bits, high_bits = _plane_bits(scheme)
    codes = _by_lane(parts.codes, _places(scheme))
    scales, factors, zeros = parts.scales, parts.factors, parts.zeros
    if zeros is not None and scheme.block == QUANTISED_DEPTH:
        zeros = _in_turns(zeros, torch.zeros_like(zeros), 1)  # A whole word for each tile.
    if parts.bases is not None:
        scales = _in_turns(scales, parts.bases, 1)
    elif factors is not None:
        # A tile reads whole words, and these blocks are longer than a tile.
        scales = _in_turns(scales, torch.zeros_like(scales), 1)
    if factors is not None and parts.base_factors is not None:
        factors = _in_turns(factors, parts.base_factors, 4)
    # Codes of other widths are spread out a word at a time, to one in each byte.
    run = 1 if scheme.bits in (4, 8) else 4
    planes = {
        "low_codes": _squeezed(codes & (2**low_bits - 1), low_bits, run),
        "high_codes": _squeezed(codes >> low_bits, high_bits, 4) if high_bits else None,
        "scales": scales,
        "factors": factors,
        "zero_points": zeros,
    }
    return {name: plane.view(torch.uint8) for name, plane in planes.items() if plane is not None}


def _in_turns(first: Tensor, second: Tensor, run: int) -> Tensor:
    runs = [part.reshape(len(part), -1, run) for part in (first, second)]
    return torch.stack(runs, 2).flatten(1)


def _places(scheme: Scheme) -> int:
    return 4 if scheme.bits == 4 and not scheme.levels else 2


def _by_lane(codes: Tensor, places: int) -> Tensor:
    """In whole tiles, each with the first lane's codes, then the second's, and so on.

    A tile is cut into as many runs as a half word has places, and each run keeps to one place.
    """
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % QUANTISED_DEPTH))
    pairs = codes.reshape(len(codes), -1, places, QUANTISED_DEPTH // (2 * LANES * places), LANES, 2)
    return pairs.permute(0, 1, 4, 3, 5, 2).flatten(1)


def _squeezed(codes: Tensor, bits: int, run: int) -> Tensor:
    """`run` neighbours take the lowest bits of as many bytes, the next `run` those above them."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)[:, None]
    fields = codes.reshape(len(codes), -1, len(shifts), run) << shifts
    return fields.sum(2, dtype=torch.uint8).flatten(1)
