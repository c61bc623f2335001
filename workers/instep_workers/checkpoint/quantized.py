"""Tensors in block formats, which stay so for as long as the back end can use them.

`gguf` is imported only where it is needed: a bare GPU host does not have it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from instep_kernels.quantization.blocks import (
    BLOCK_KINDS,
    FP8_KIND,
    INTEGER_KINDS,
    SCALED_KIND,
    Blocks,
)
from instep_kernels.quantization.codes import SCHEMES, read_blocks, to_floats
from instep_workers.checkpoint import fp8
from instep_workers.sharding.shard import Ranges

FALLBACK_KIND = "Q8_0"
"""For kinds that a back end lacks. It is finer than any of them, so little is lost twice."""
_WEIGHTS_AT_ONCE = 2**21


def bytes_per_weight(kind: str) -> float:
    weights, size = _block_of(kind)
    return size / weights


def block_weights(kind: str) -> int:
    return _block_of(kind)[0]


def _block_of(kind: str) -> tuple[int, int]:
    """How many weights a block has, and how many bytes."""
    if scheme := SCHEMES.get(kind):
        return scheme.block, scheme.block_bytes
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]]


def _expand(rows: NDArray[np.uint8], kind: str, multiplier: float, divisor: float) -> NDArray[Any]:
    if kind == FP8_KIND:
        return fp8.expand_blocks(rows)
    if kind in INTEGER_KINDS or (multiplier, divisor) != (1, 1):
        parts = read_blocks(SCHEMES[kind], torch.tensor(rows))
        scales = parts.scales.float() * multiplier
        scales /= torch.full_like(scales, divisor)
        return to_floats(SCHEMES[kind], replace(parts, scales=scales)).numpy()
    from gguf import GGMLQuantizationType, dequantize

    return dequantize(rows, GGMLQuantizationType[kind])


def _as_fallback(floats: NDArray[Any]) -> NDArray[Any]:
    from gguf import GGMLQuantizationType, quantize

    return quantize(floats, GGMLQuantizationType[FALLBACK_KIND])


@dataclass(frozen=True, slots=True)
class Quantized:
    """A block-quantised tensor, which can be indexed along any dimension but the last."""

    kind: str
    inputs: int
    data: NDArray[np.uint8]
    """The last dimension holds one row's blocks."""
    scale: float = 1.0
    """A factor on every weight, which a GGUF file stores apart from NVFP4's blocks."""
    multiplier: float = 1.0
    """Multiplies the blocks' scales, as ModelOpt's global scale does. That rounds otherwise."""
    divisor: float = 1.0
    """Divides the blocks' scales, as the global scale of compressed-tensors' NVFP4 does."""
    order: NDArray[np.int32] | None = None
    """The input that each stored column multiplies, if they are permuted."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.inputs

    def __getitem__(self, index: int | slice | Sequence[int]) -> "Quantized":
        if self.data.ndim == 1:
            raise IndexError("a quantised row cannot be cut")
        rows = index if isinstance(index, int | slice) else np.asarray(index)
        return replace(self, data=self.data[rows])

    def __iter__(self) -> Iterator["Quantized"]:
        return (self[index] for index in range(len(self.data)))

    def floats(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        result = torch.empty(self.shape, dtype=dtype)
        self._convert(result.view(-1, self.inputs), torch.from_numpy)
        return result

    def blocks(self, kinds: Collection[str] = BLOCK_KINDS) -> Blocks:
        """In its own kind if that is one of `kinds`, and no scale has to be multiplied in."""
        scale = self.scale * self.multiplier / self.divisor
        if self.kind in kinds and (scale == 1 or self.kind == SCALED_KIND):
            rows = np.ascontiguousarray(self.data)
            return Blocks(self.kind, self.inputs, rows, scale, self.order)
        row_bytes = round(self.inputs * bytes_per_weight(FALLBACK_KIND))
        rows = np.empty((len(self.data), row_bytes), np.uint8)
        self._convert(rows, _as_fallback)
        return Blocks(FALLBACK_KIND, self.inputs, rows)

    def _convert(self, destination: Any, encode: Callable[[NDArray[Any]], object]) -> None:
        """A few rows at a time, so that the whole never exists as float32."""
        rows = self.data.reshape(-1, self.data.shape[-1])
        step = max(1, _WEIGHTS_AT_ONCE // self.inputs)
        for first in range(0, len(rows), step):
            some = slice(first, first + step)
            stored = np.ascontiguousarray(rows[some])
            floats = _expand(stored, self.kind, self.multiplier, self.divisor)
            if self.order is not None:
                floats = floats.take(np.argsort(self.order), 1)
            if self.scale != 1:
                floats *= np.float32(self.scale)
            destination[some] = encode(floats)


Weight = torch.Tensor | Quantized


def as_floats(weight: Weight) -> torch.Tensor:
    return weight.floats() if isinstance(weight, Quantized) else weight


def scaled(weight: Weight, scale: float) -> Weight:
    if isinstance(weight, Quantized):
        return replace(weight, scale=weight.scale * scale)
    return (weight.float() * scale).to(weight.dtype)


def cut_out(weight: Weight, rows: Ranges | None, columns: Ranges | None) -> Weight:
    """None keeps all. Quantised columns come in whole blocks. Nothing else is touched."""
    if isinstance(weight, Quantized):
        inputs, (weights, size) = weight.inputs, _block_of(weight.kind)
        if columns is not None:
            if weight.order is not None and sum(map(len, columns)) < inputs:
                raise ValueError("the columns of an act-order matrix cannot be divided")
            inputs = sum(map(len, columns))
            columns = [range(c.start // weights * size, c.stop // weights * size) for c in columns]
        data = _take(_take(weight.data, -2, rows), -1, columns)
        return replace(weight, inputs=inputs, data=data)
    for axis, cut in ((-2, rows), (-1, columns)):
        if cut is not None and sum(map(len, cut)) < weight.shape[axis]:
            weight = torch.cat([weight.narrow(axis, run.start, len(run)) for run in cut], axis)
    return weight


def _take(data: NDArray[np.uint8], axis: int, cut: Ranges | None) -> NDArray[np.uint8]:
    if cut is None or sum(map(len, cut)) == data.shape[axis]:
        return data
    runs = (np.split(data, (run.start, run.stop), axis)[1] for run in cut)
    return np.concatenate(list(runs), axis)
