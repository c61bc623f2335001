"""Low-rank updates, in float32 and one adapter at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.low_rank import AdapterTable, LowRank, PackedAdapter, Site


class ReferenceAdapters(AdapterTable):
    def __init__(self) -> None:
        self._slots: dict[int, Mapping[Site, LowRank]] = {}

    def pack(self, updates: Mapping[Site, LowRank]) -> PackedAdapter:
        size = sum(update.down.nbytes + update.up.nbytes for update in updates.values())
        return PackedAdapter(dict(updates), size)

    def put(self, slot: int, adapter: PackedAdapter | None) -> None:
        if adapter:
            self._slots[slot] = adapter.updates
        else:
            self._slots.pop(slot, None)

    def updated(self, batch: Batch, x: Tensor | None, site: Site, y: Tensor) -> Tensor:
        slots, y = torch.from_numpy(batch.adapter_slots), y.clone()
        if len(y) != len(slots):
            slots = slots[batch.outputs]
        for slot in set(slots.tolist()) - {NO_SLOT}:
            if (update := self._slots[slot].get(site)) is None:
                continue
            rows, down = slots == slot, update.down.float()
            if x is None:
                columns = torch.from_numpy(batch.tokens) - (site.first_token or 0)
                rows &= (columns >= 0) & (columns < site.inputs)
                narrow = down.T[columns[rows]]
            else:
                narrow = x[rows] @ down.T
            y[rows] += update.scale * narrow @ update.up.float().T
            if update.affine is not None:
                y[rows] = y[rows] * update.affine[0] + update.affine[1]
        return y
