"""The cache and a step's page tables, in the forms that other packages read.

Tables are built on the GPU, so that a graph builds them anew in each replay.
"""

from functools import cached_property

import torch
from torch import Tensor

from instep_kernels.cache_layers import CacheMemory, KvLayer
from instep_kernels.gpu.kernels.cache import kv_views
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.gpu.padding import StepShape


class Pages:
    """One step's paged KV cache and block tables, as attention libraries take them."""

    def __init__(self, step: DeviceStep, shape: StepShape, cache: CacheMemory) -> None:
        self.step, self.shape, self.cache = step, shape, cache
        self._tables: dict[int, Tensor] = {}

    def by_page(self, layer: KvLayer) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values, as [page, token, head, dimension]."""
        return kv_views(self.cache, layer)

    def table(self, layer: KvLayer) -> Tensor:
        """[span, page]. Every entry of a real span is one of its own pages."""
        group = self.cache.kv_places[layer].group
        if group not in self._tables:
            step, groups = self.step, self.step.groups
            starts = step.page_starts[group:-1:groups, None]
            lasts = step.page_starts[group + 1 :: groups, None] - 1
            places = starts + torch.arange(self.shape.table_width, device=starts.device)
            table = step.pages[torch.maximum(torch.minimum(places, lasts), starts)]
            # A tile loads keys from before the window too, and a weight of zero times NaN is NaN.
            # So a page that was given back reads as the oldest one left, which is full.
            held = table >= 0
            oldest = table.gather(1, held.to(torch.uint8).argmax(1, keepdim=True))
            self._tables[group] = torch.where(held, table, oldest)
        return self._tables[group]

    @cached_property
    def key_counts(self) -> Tensor:
        """For each span, the position after its last. Zero for padding."""
        starts, ends = self.step.span_starts[:-1], self.step.span_starts[1:]
        return (self.step.positions[ends - 1] + 1) * (ends > starts)
