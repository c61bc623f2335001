"""Packs adapters for the native low-rank op. `src/ops/low_rank.h` describes the layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from instep_kernels.cpu import _native
from instep_kernels.cpu._native import Format
from instep_kernels.cpu.host_memory import Arena
from instep_kernels.low_rank import MAX_ADAPTER_SLOTS, AdapterTable, LowRank, PackedAdapter, Site

_LANES = 16
_BLOCK = 32
_HALVES = {torch.float16: Format.float16, torch.bfloat16: Format.bfloat16}

Bytes = NDArray[np.uint8]


class CpuAdapters(AdapterTable):
    """An update keeps its own type, but has 8 bits beside a quantised matrix.

    A step reads every adapter that it names, so their bytes are most of what they cost.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self.native = _native.AdapterTable(len(sites), MAX_ADAPTER_SLOTS)
        self._held: dict[int, PackedAdapter | None] = {}
        """The memory that the native table points into."""

    def pack(self, updates: Mapping[Site, LowRank]) -> PackedAdapter:
        # In the order of the sites, which is about that in which a step reads them.
        parts = {site: _parts(site, updates[site]) for site in self._sites if site in updates}
        size = Arena.room_for(len(part) for _, some in parts.values() for part in some)
        arena = Arena(size)
        natives: list[_native.LowRank | None] = [None] * len(self._sites)
        for site, (kind, some) in parts.items():
            update, kept = updates[site], [arena.take(len(part)) for part in some]
            for place, part in zip(kept, some, strict=True):
                place[:] = part
            shape = site.outputs, update.rank, site.inputs
            natives[site.index] = _native.LowRank(kind, *shape, update.scale, *kept)
        return PackedAdapter((natives, arena), size)

    def put(self, slot: int, adapter: PackedAdapter | None) -> None:
        self.native.put(slot, adapter.updates[0] if adapter else [])
        self._held[slot] = adapter


def _parts(site: Site, update: LowRank) -> tuple[Format, list[Bytes]]:
    """The format of the two factors, and the bytes of those and of any gains and offsets."""
    factors = update.down, update.up
    # A lookup reads little, and ranks divide its inputs, which would move the blocks.
    if site.matrix.quantized and site.first_token is None:
        kind, parts = Format.q8_0, [_rounded(_floats(each)) for each in factors]
    elif update.down.dtype == update.up.dtype and update.up.dtype in _HALVES:
        kind = _HALVES[update.up.dtype]
        parts = [_panels(each.view(torch.int16).numpy()) for each in factors]
    else:
        kind, parts = Format.float32, [_panels(_floats(each)) for each in factors]
    parts.append(np.zeros(0, np.float32) if update.affine is None else update.affine.numpy())
    return kind, [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]


def _floats(values: torch.Tensor) -> NDArray[np.float32]:
    """By numpy, since torch would wake its own threads, which then spin on the kernels' cores."""
    if values.dtype == torch.bfloat16:
        return (values.view(torch.int16).numpy().astype(np.int32) << 16).view(np.float32)
    return values.numpy().astype(np.float32, copy=False)


def _panels(factor: NDArray[Any]) -> NDArray[Any]:
    """From [output, input] to [panel, input, lane]."""
    outputs, inputs = factor.shape
    if spare := -outputs % _LANES:
        factor = np.pad(factor, ((0, spare), (0, 0)))
    return np.ascontiguousarray(factor.reshape(-1, _LANES, inputs).transpose(0, 2, 1))


def _rounded(factor: NDArray[np.float32]) -> Bytes:
    """Its panels in Q8_0."""
    outputs, inputs = factor.shape
    quads = -(-inputs // 4)
    block = min(4 * quads, _BLOCK)
    blocks = np.pad(factor, ((0, -outputs % _LANES), (0, -inputs % block)))
    blocks = blocks.reshape(len(blocks) // _LANES, _LANES, -1, block)
    least = np.maximum(np.abs(blocks).max(3, keepdims=True) / np.float32(127), np.float32(1e-30))
    # Rounded up to bfloat16, so that no code passes 127.
    scales = (least.view(np.uint32) + 0xFFFF) >> 16
    codes = (np.rint(blocks / (scales << 16).view(np.float32)) + 128).astype(np.uint8)
    # From [panel, lane, block, word] to each block's words, lane by lane.
    planes = [
        np.ascontiguousarray(words.transpose(0, 2, 3, 1)).view(np.uint8)
        for words in (scales.astype(np.uint16), codes.view(np.uint32))
    ]
    count, per_panel = planes[0].shape[:2]
    panels = np.concatenate([plane.reshape(count, per_panel, -1) for plane in planes], 2)
    return panels.reshape(count, -1)[:, : (2 * per_panel + 4 * quads) * _LANES]
