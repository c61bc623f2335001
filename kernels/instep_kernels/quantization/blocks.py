"""Weights that arrive already quantised."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK_KINDS = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
"""The GGUF types that a back end keeps quantised."""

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

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.inputs
