"""Zeroes the bytes of a block that none of its items wrote.

They hold whatever their page held before, which may be another tenant's or from before a reset.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.peers import BlockData
from instep_kernels.cache_layers import INT16, PAGE_TOKENS, KvLayer, PagedLayer, RowLayer
from instep_kernels.scan_layout import CHUNK_TOKENS
from instep_workers.kv_transfer.blocks import STATE, BlockFormat

Positions = NDArray[np.uint8]
"""For each of some bytes, the position in the page whose token writes it, or `_PADDING`."""

_PADDING = 255
_SCALE_BYTES = 2


class Blanker:
    """Blanks the blocks of one format."""

    def __init__(self, block_format: BlockFormat) -> None:
        self._open_chunks = block_format.open_chunks
        self._positions = [np.frombuffer(part.positions, np.uint8) for part in block_format.parts]
        self._padding = [np.flatnonzero(positions == _PADDING) for positions in self._positions]

    def blank(self, payload: BlockData, part: int, end: int) -> None:
        if part == STATE:
            for rows in self._open_chunks:
                payload[rows.start + end % CHUNK_TOKENS * rows.step : rows.stop] = 0
            return
        pages = payload.reshape(-1, len(self._positions[part]))
        pages[:, self._padding[part]] = 0
        if used := end % PAGE_TOKENS:
            pages[-1] *= self._positions[part] < used


def layer_positions(layer: PagedLayer, dtype: torch.dtype, *, on_cpu: bool) -> Positions:
    """The `Positions` of a layer's share of a page, in the CPU's layout or in `kv_share`'s."""
    if isinstance(layer, RowLayer):
        rows = _grid(1, layer.width * layer.element(dtype).itemsize)
        return np.pad(rows, (0, layer.page_bytes(dtype) - len(rows)), constant_values=_PADDING)
    head = _cpu_head(layer, dtype) if on_cpu else _gpu_head(layer, dtype)
    if on_cpu or not dtype.is_floating_point:
        return np.tile(head, layer.heads)
    return np.tile(head.reshape(PAGE_TOKENS * layer.sides, -1), layer.heads).ravel()


def _cpu_head(layer: KvLayer, dtype: torch.dtype) -> Positions:
    # 16-bit codes lie in pairs: of dimensions in the keys, and of tokens in the values.
    pair = 2 if dtype == INT16 else 1
    keys = _grid(layer.padded_size // pair, pair * dtype.itemsize)
    values = _grid(layer.sides - 1, layer.padded_size * dtype.itemsize)
    values = values.reshape(-1, pair, layer.padded_size, dtype.itemsize).swapaxes(1, 2).ravel()
    return np.concatenate([keys, values, _grid(_scales(layer, dtype), _SCALE_BYTES)])


def _gpu_head(layer: KvLayer, dtype: torch.dtype) -> Positions:
    vectors = _grid(1, layer.sides * layer.padded_size * dtype.itemsize)
    vectors.reshape(PAGE_TOKENS * layer.sides, -1)[:, layer.head_size * dtype.itemsize :] = _PADDING
    return np.concatenate([vectors, _grid(1, _scales(layer, dtype) * _SCALE_BYTES)])


def _scales(layer: KvLayer, dtype: torch.dtype) -> int:
    """How many scales one head has for a token."""
    return layer.sides * layer.scales(dtype)


def _grid(rows: int, width: int) -> Positions:
    """The `Positions` of bytes that lie as [row][token][`width` bytes]."""
    return np.tile(np.arange(PAGE_TOKENS, dtype=np.uint8).repeat(width), rows)
