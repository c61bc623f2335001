"""Multimodal rotary positions (M-RoPE), which part from cache positions at the first image.

An image's token is at (start, start + row, start + column), and the text after it goes on from the
largest of those. They follow from the items before them, so equal prefixes may share their pages.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from instep_core.messages import ImageSpan
from instep_kernels.batch import ROTARY_AXES, Ints


class ImageGrid(NamedTuple):
    """Where an image's tokens lie in a sequence, row by row."""

    start: int
    length: int
    columns: int

    @classmethod
    def of(cls, image: ImageSpan, token_side: int) -> "ImageGrid":
        # The encoder refuses an image that is not made of whole tokens.
        return cls(image.start, image.length, max(image.width // token_side, 1))


def rotary_shifts(grids: Iterable[ImageGrid], start: int, end: int) -> Ints:
    """For each position in [start, end), its three rotary positions less the position itself."""
    shifts = np.zeros((end - start, ROTARY_AXES), np.int32)
    for first, length, columns in grids:
        inside = np.arange(max(start, first), min(end, first + length)) - first
        if len(inside):
            places = np.stack([np.zeros_like(inside), *np.divmod(inside, columns)], 1)
            shifts[inside + first - start] += places - inside[:, None]
        shifts[max(first + length - start, 0) :] += max(length // columns, columns) - length
    return shifts
