"""FP8 weights, which a checkpoint stores apart from their scales, as self-contained blocks."""

import numpy as np
import torch
from numpy.typing import NDArray

from instep_kernels.quantization.blocks import FP8_BLOCK_BYTES, FP8_BLOCK_WEIGHTS

_SCALE_BYTES = FP8_BLOCK_BYTES - FP8_BLOCK_WEIGHTS
_CODES = torch.arange(256, dtype=torch.uint8)
_VALUES: NDArray[np.float32] = _CODES.view(torch.float8_e4m3fn).float().numpy()


def block_scales(scales: torch.Tensor, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """One for each block of each row, from one for the tensor, a row, or a 128 by 128 tile."""
    *stack, outputs, inputs = shape
    given: NDArray[np.float32] = scales.float().numpy()
    if given.size == 1:
        given = given.reshape((1,) * len(shape))
    # A stack of experts may have one scale each, and a row's may lack its last dimension.
    given = given.reshape(given.shape + (1,) * (len(shape) - given.ndim))
    if np.size(given, -2) == _blocks_in(outputs):
        given = given.repeat(FP8_BLOCK_WEIGHTS, axis=-2)[..., :outputs, :]
    return np.broadcast_to(given, (*stack, outputs, _blocks_in(inputs)))


def to_blocks(weights: NDArray[np.uint8], scales: NDArray[np.float32]) -> NDArray[np.uint8]:
    blocks = np.empty((*scales.shape, FP8_BLOCK_BYTES), np.uint8)
    blocks[..., :_SCALE_BYTES] = np.array(scales[..., None], "<f4", order="C").view(np.uint8)
    blocks[..., _SCALE_BYTES:] = weights.reshape(*scales.shape, FP8_BLOCK_WEIGHTS)
    return blocks.reshape(*scales.shape[:-1], -1)


def to_floats(weights: NDArray[np.uint8], scales: NDArray[np.float32]) -> NDArray[np.float32]:
    """For rows that are no whole number of blocks."""
    spread = scales.repeat(FP8_BLOCK_WEIGHTS, axis=-1)[..., : weights.shape[-1]]
    return np.asarray(_VALUES[weights] * spread, np.float32)


def expand_blocks(rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    blocks = rows.reshape(len(rows), -1, FP8_BLOCK_BYTES)
    scales = np.ascontiguousarray(blocks[..., :_SCALE_BYTES]).view("<f4")
    floats = np.asarray(_VALUES[blocks[..., _SCALE_BYTES:]] * scales, np.float32)
    return floats.reshape(len(rows), -1)


def _blocks_in(size: int) -> int:
    return -(-size // FP8_BLOCK_WEIGHTS)
