"""Weights that arrive already quantised."""

from dataclasses import dataclass
from itertools import product, starmap

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class IntegerFormat:
    """Integer codes with a scale for each block, as AWQ, GPTQ and compressed-tensors have them.

    A block is a little-endian float32 scale, a float16 zero point if it has one, then unsigned
    codes. Four-bit codes lie as in Q4_0. Without a zero point they count from their middle.
    """

    bits: int
    block: int
    zero_points: bool

    @property
    def kind(self) -> str:
        return f"I{self.bits}{'Z' * self.zero_points}_{self.block}"


INTEGER_KINDS = {
    each.kind: each
    for each in starmap(IntegerFormat, product((4, 8), (32, 64, 128), (False, True)))
}

GGUF_KINDS = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"),
    *("Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
)

BLOCK_KINDS = (*GGUF_KINDS, *INTEGER_KINDS)
"""The kinds that every back end keeps quantised."""

SCALED_KIND = "NVFP4"
"""The only kind whose matrices have a scale of their own, beside those of their blocks."""

FP8_KIND = "F8_128"
"""A block is a little-endian float32 scale, then 128 weights as float8_e4m3fn."""
FP8_BLOCK_WEIGHTS = 128
FP8_BLOCK_BYTES = 4 + FP8_BLOCK_WEIGHTS


@dataclass(frozen=True, slots=True)
class Blocks:
    """A block-quantised weight matrix, as its file stores it."""

    kind: str
    """One of `Backend.block_kinds`."""
    inputs: int
    rows: NDArray[np.uint8]
    """For each output, its blocks as GGUF stores them."""
    scale: float = 1.0
    """A factor on every weight of a `SCALED_KIND`."""
    order: NDArray[np.int32] | None = None
    """The input that each stored column multiplies, if they are permuted. Only `Ops.project` and
    `Ops.experts` take such a matrix."""

    def __post_init__(self) -> None:
        if self.scale != 1 and self.kind != SCALED_KIND:
            raise ValueError(f"A {self.kind} matrix cannot have a scale of its own.")
        order = self.order
        if order is not None and not np.array_equal(np.sort(order), np.arange(self.inputs)):
            raise ValueError(f"The order of a matrix is no permutation of {self.inputs} inputs.")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.inputs
