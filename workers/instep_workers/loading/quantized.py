"""Tensors in GGUF's block formats, which stay so for as long as the back end can use them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize
from numpy.typing import NDArray

from instep_kernels.blocks import BLOCK_KINDS, Blocks

FALLBACK_KIND = "Q8_0"
"""What the rarer kinds become. It is finer than any of them, so little is lost twice."""
_WEIGHTS_AT_ONCE = 2**21


def bytes_per_weight(kind: str) -> float:
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    return size / weights


@dataclass(frozen=True, slots=True)
class Quantized:
    """Indexed like a tensor, along any dimension but the last."""

    kind: str
    inputs: int
    data: NDArray[np.uint8]
    """The last dimension holds one row's blocks."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.inputs

    def __getitem__(self, index: int | slice | Sequence[int]) -> "Quantized":
        if self.data.ndim == 1:
            raise IndexError("a quantised row cannot be cut")
        rows = index if isinstance(index, int | slice) else np.asarray(index)
        return Quantized(self.kind, self.inputs, self.data[rows])

    def __iter__(self) -> Iterator["Quantized"]:
        return (self[index] for index in range(len(self.data)))

    def floats(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        result = torch.empty(self.shape, dtype=dtype)
        self._convert(result.view(-1, self.inputs), torch.from_numpy)
        return result

    def blocks(self) -> Blocks:
        if self.kind in BLOCK_KINDS:
            return Blocks(self.kind, self.inputs, np.ascontiguousarray(self.data))
        row_bytes = round(self.inputs * bytes_per_weight(FALLBACK_KIND))
        rows = np.empty((len(self.data), row_bytes), np.uint8)
        self._convert(rows, lambda floats: quantize(floats, GGMLQuantizationType[FALLBACK_KIND]))
        return Blocks(FALLBACK_KIND, self.inputs, rows)

    def _convert(self, destination: Any, encode: Callable[[NDArray[Any]], object]) -> None:
        """A few rows at a time, so that the whole never exists as float32."""
        rows = self.data.reshape(-1, self.data.shape[-1])
        step = max(1, _WEIGHTS_AT_ONCE // self.inputs)
        for first in range(0, len(rows), step):
            some = slice(first, first + step)
            destination[some] = encode(dequantize(rows[some], GGMLQuantizationType[self.kind]))


Weight = torch.Tensor | Quantized


def as_floats(weight: Weight) -> torch.Tensor:
    return weight.floats() if isinstance(weight, Quantized) else weight
