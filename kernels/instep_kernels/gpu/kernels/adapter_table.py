"""Adapters as they lie on the GPU, and the directory through which kernels find them."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from instep_kernels.gpu.device import Array, Gpu, offsets_of
from instep_kernels.gpu.kernels.low_rank import FIELDS, RANK_STEP
from instep_kernels.low_rank import MAX_ADAPTER_SLOTS, AdapterTable, LowRank, PackedAdapter, Site


class GpuAdapters(AdapterTable):
    """An update has the type in which its site's matrix is multiplied."""

    def __init__(self, gpu: Gpu, sites: Sequence[Site]) -> None:
        self._gpu, self._sites = gpu, len(sites)
        self._held: dict[int, PackedAdapter] = {}

    @cached_property
    def directory(self) -> Tensor:
        """[slot, site, field]. Made with the first adapter. Graphs hold its address."""
        shape = MAX_ADAPTER_SLOTS, self._sites, FIELDS
        return torch.zeros(shape, dtype=torch.int64, device=self._gpu.device)

    def pack(self, updates: Mapping[Site, LowRank]) -> PackedAdapter:
        parts = [part for site, update in updates.items() for part in _parts(site, update)]
        offsets = offsets_of(parts)

        def fill(staged: Array) -> None:
            for part, start in zip(parts, offsets, strict=False):
                staged[0, start : start + len(part)] = part

        with self._gpu.working():
            size = max(offsets[-1], 1)
            memory = torch.empty(1, size, dtype=torch.uint8, device=self._gpu.device)
        # Torch may have taken the memory from a step that is still running.
        self._gpu.wait_for_started()
        self._gpu.write_rows(memory, [0], fill)
        entries = np.zeros((self._sites, FIELDS), np.int64)
        addresses = memory.data_ptr() + np.array(offsets[:-1], np.int64).reshape(-1, 3)
        for (site, update), (down, up, affine) in zip(updates.items(), addresses, strict=True):
            rank, scale = update.rank + -update.rank % RANK_STEP, np.float32(update.scale)
            affine = 0 if update.affine is None else affine
            entries[site.index] = rank, down, up, affine, scale.view(np.int32), 0
        return PackedAdapter((entries, memory), size)

    def put(self, slot: int, adapter: PackedAdapter | None) -> None:
        with self._gpu.working():
            if adapter:
                self.directory[slot] = self._gpu.send([adapter.updates[0]])[0]
                self._held[slot] = adapter
            elif self._held.pop(slot, None):
                self.directory[slot] = 0


def _parts(site: Site, update: LowRank) -> list[Array]:
    """The bytes of the two factors, and of any gains and offsets."""
    spare, operand = -update.rank % RANK_STEP, site.matrix.operand
    factors = pad(update.down, (0, 0, 0, spare)), pad(update.up, (0, spare))
    affine = torch.zeros(0) if update.affine is None else update.affine
    parts = *(factor.to(operand) for factor in factors), affine
    return [part.contiguous().flatten().view(torch.uint8).numpy() for part in parts]
