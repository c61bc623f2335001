"""Weights that arrive already quantised."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK_KINDS = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
"""The GGUF types that a back end keeps quantised."""


@dataclass(frozen=True, slots=True)
class Blocks:
    kind: str
    """One of BLOCK_KINDS."""
    inputs: int
    rows: NDArray[np.uint8]
    """For each output, its blocks as GGUF stores them."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.inputs
