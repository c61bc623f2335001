"""Weights as they lie on the GPU.

A quantised row keeps its codes and scales, but sorts them into planes, so that one kernel reads
every kind with wide, aligned loads. Within a tile the codes are sorted by the thread that hands
them to the tensor cores, so that unpacking moves nothing between threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from instep_core.config import Quantization
from instep_kernels.gpu.kernels.launch import tiles
from instep_kernels.quantization.blocks import Blocks
from instep_kernels.quantization.codes import SCHEMES, Codes, Scheme, quantize_q8, read_blocks

LANES = 4
"""How many threads share a row of a tensor core's left operand. They take pairs in turn."""
QUANTISED_DEPTH = 128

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
    block: int = 0
    group: int = 0
    # Where each plane starts in a row, or zero if there is none.
    high_codes: int = 0
    scales: int = 0
    """Each is followed by its base, if it has one."""
    factors: int = 0
    """Eight for each tile, of which the last four are of the bases if there are any."""


@dataclass(frozen=True, slots=True, eq=False)
class PackedWeight:
    """A weight matrix and its bias, in the layout that the kernels read."""

    data: Tensor
    """A row for each output: floats, or uint8 planes."""
    bias: Tensor | None
    format: Format
    described: bool = False
    """Whether the device's copy engine (TMA) can load its tiles, through a tensor descriptor."""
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
    scheme: Scheme, shape: tuple[int, int], bias: Tensor | None, read: Callable[[slice], Codes]
) -> PackedWeight:
    outputs, inputs = shape
    low_bits = 8 if scheme.bits == 8 else 4
    high_bits = scheme.bits - low_bits
    sample = read(slice(0, 1))
    starts, stride, padded = {}, 0, tiles(inputs, QUANTISED_DEPTH) * QUANTISED_DEPTH
    for name, plane in _planes(sample, low_bits, high_bits).items():
        # Zeros fill the last tile.
        covered = padded if name.endswith("codes") else sample.codes.shape[1]
        starts[name] = stride
        stride += tiles(plane.shape[1] * padded // covered, _ALIGNMENT) * _ALIGNMENT
    data = sample.codes.new_zeros(outputs, stride)
    at_once = max(WEIGHTS_AT_ONCE // inputs, 1)
    for first in range(0, outputs, at_once):
        some = slice(first, first + at_once)
        for name, plane in _planes(read(some), low_bits, high_bits).items():
            data[some, starts[name] : starts[name] + plane.shape[1]] = plane
    del starts["low_codes"]
    layout = Format(
        inputs=inputs,
        depth=QUANTISED_DEPTH,
        stride=stride,
        low_bits=low_bits,
        high_bits=high_bits,
        places=_places(scheme.bits),
        zero=scheme.zero,
        floating=scheme.floating,
        based=sample.bases is not None,
        block=scheme.block,
        group=scheme.group,
        **starts,
    )
    return PackedWeight(data, bias, layout)


def _planes(parts: Codes, low_bits: int, high_bits: int) -> dict[str, Tensor]:
    codes = _by_lane(parts.codes, _places(low_bits + high_bits))
    scales, factors = parts.scales, parts.factors
    if parts.bases is not None:
        scales = _in_turns(scales, parts.bases, 1)
    elif factors is not None:
        # A tile reads whole words, and these blocks are longer than a tile.
        scales = _in_turns(scales, torch.zeros_like(scales), 1)
    if factors is not None and parts.base_factors is not None:
        factors = _in_turns(factors, parts.base_factors, 4)
    planes = {
        # Two planes are put together a word at a time, with a code in each byte.
        "low_codes": _squeezed(codes & (2**low_bits - 1), low_bits, 4 if high_bits else 1),
        "high_codes": _squeezed(codes >> low_bits, high_bits, 4) if high_bits else None,
        "scales": scales,
        "factors": factors,
    }
    return {name: plane.view(torch.uint8) for name, plane in planes.items() if plane is not None}


def _in_turns(first: Tensor, second: Tensor, run: int) -> Tensor:
    runs = [part.reshape(len(part), -1, run) for part in (first, second)]
    return torch.stack(runs, 2).flatten(1)


def _places(bits: int) -> int:
    return 4 if bits == 4 else 2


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
