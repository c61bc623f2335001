"""Weights as they lie on the GPU.

A quantised row keeps its codes and scales, but sorts them into planes, so that one kernel reads
every kind with wide, aligned loads.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from instep_core.config import Quantization
from instep_kernels.gpu.kernels.launch import tiles
from instep_kernels.quantization.blocks import Blocks
from instep_kernels.quantization.codes import SCHEMES, Codes, Scheme, quantize_q8, read_blocks

_QUANTISED_DEPTH = 128
_ALIGNMENT = 16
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
    zero: int = 0
    floating: bool = False
    block: int = 0
    group: int = 0
    # Where each plane starts in a row, or zero if there is none.
    high_codes: int = 0
    scales: int = 0
    bases: int = 0
    factors: int = 0
    base_factors: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class PackedWeight:
    """A weight matrix and its bias, in the layout that the kernels read."""

    data: Tensor
    """A row for each output: floats, or uint8 planes."""
    bias: Tensor | None
    format: Format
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
    return PackedWeight(
        data, bias, Format(inputs, 32 if data.dtype == torch.float32 else 64, inputs)
    )


def _quantised(
    scheme: Scheme, shape: tuple[int, int], bias: Tensor | None, read: Callable[[slice], Codes]
) -> PackedWeight:
    outputs, inputs = shape
    low_bits = 8 if scheme.bits == 8 else 4
    high_bits = scheme.bits - low_bits
    sample = read(slice(0, 1))
    starts, stride = {}, 0
    for name, plane in _planes(sample, low_bits, high_bits).items():
        # Zeros fill the last tile.
        size = plane.shape[1] * tiles(inputs, _QUANTISED_DEPTH) * _QUANTISED_DEPTH
        starts[name] = stride
        stride += tiles(size // sample.codes.shape[1], _ALIGNMENT) * _ALIGNMENT
    data = sample.codes.new_zeros(outputs, stride)
    at_once = max(WEIGHTS_AT_ONCE // inputs, 1)
    for first in range(0, outputs, at_once):
        some = slice(first, first + at_once)
        for name, plane in _planes(read(some), low_bits, high_bits).items():
            data[some, starts[name] : starts[name] + plane.shape[1]] = plane
    del starts["low_codes"]
    layout = Format(
        inputs=inputs,
        depth=_QUANTISED_DEPTH,
        stride=stride,
        low_bits=low_bits,
        high_bits=high_bits,
        zero=scheme.zero,
        floating=scheme.floating,
        block=scheme.block,
        group=scheme.group,
        **starts,
    )
    return PackedWeight(data, bias, layout)


def _planes(parts: Codes, low_bits: int, high_bits: int) -> dict[str, Tensor]:
    planes = {
        "low_codes": _squeezed(parts.codes & (2**low_bits - 1), low_bits),
        "high_codes": _squeezed(parts.codes >> low_bits, high_bits) if high_bits else None,
        "scales": parts.scales,
        "bases": parts.bases,
        "factors": parts.factors,
        "base_factors": parts.base_factors,
    }
    return {name: plane.view(torch.uint8) for name, plane in planes.items() if plane is not None}


def _squeezed(codes: Tensor, bits: int) -> Tensor:
    """Neighbours share a byte, the first in its lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (codes.reshape(len(codes), -1, len(shifts)) << shifts).sum(2, dtype=torch.uint8)
