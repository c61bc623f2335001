"""Weights as floats, with the rounding that a quantised matmul implies."""

from dataclasses import dataclass

import torch
from torch.nn.functional import linear, pad

from instep_kernels.quantization.blocks import INTEGER_KINDS, Blocks
from instep_kernels.quantization.codes import SCHEMES, read_blocks, to_floats

_BLOCK = 32


def _blocks(rows: torch.Tensor) -> torch.Tensor:
    padded = pad(rows, (0, -rows.shape[1] % _BLOCK))
    return padded.reshape(len(rows), padded.shape[1] // _BLOCK, _BLOCK)


def dequantize(weight: Blocks) -> torch.Tensor:
    """With its columns as they are stored."""
    if weight.kind in INTEGER_KINDS:
        scheme = SCHEMES[weight.kind]
        return to_floats(scheme, read_blocks(scheme, torch.tensor(weight.rows)))
    import gguf  # A bare GPU host does not have it.

    floats = gguf.dequantize(weight.rows, gguf.GGMLQuantizationType[weight.kind])
    return torch.from_numpy(floats).reshape(weight.shape) * weight.scale


def round_weights(weight: torch.Tensor) -> torch.Tensor:
    """To Q8_0 and back: a float16 scale for each 32 weights, ties away from zero."""
    blocks = _blocks(weight)
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    scaled = (blocks * (1 / scale)).nan_to_num(0, 0, 0).double()
    whole = (scaled + 0.5 * scaled.sign()).trunc().float()
    return (whole * scale.half().float()).flatten(1)[:, : weight.shape[1]]


def round_activations(x: torch.Tensor) -> torch.Tensor:
    """To 8 bits and back: a float32 scale for each 32 values of a row, ties to even."""
    blocks = _blocks(x)
    peak = blocks.abs().amax(-1, keepdim=True)
    inverse = torch.full_like(peak, 127) / peak
    whole = (blocks * inverse).nan_to_num(0, 0, 0).round()
    return (whole * (peak / 127)).flatten(1)[:, : x.shape[1]]


@dataclass(frozen=True, slots=True)
class ReferenceMatrix:
    weight: torch.Tensor
    bias: torch.Tensor | None
    quantized: bool
    order: torch.Tensor | None = None
    """The input that each of the weight's columns multiplies."""

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        x = x if self.order is None else x[:, self.order]
        return linear(round_activations(x) if self.quantized else x, self.weight, self.bias)
