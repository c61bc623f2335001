"""Keeps the layers that a GPU has no room for on the CPU, with a cache in host memory."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from instep_core.config import EngineConfig
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.device import OLDEST_CAPABILITY
from instep_kernels.ops import Backend, Program
from instep_workers.hardware import devices
from instep_workers.kv_cache.layout import CacheLayout, spread_layout
from instep_workers.kv_cache.reserve import reserve_cache
from instep_workers.kv_cache.sizing import CacheSize, size_cache
from instep_workers.kv_cache.storage import Storage
from instep_workers.kv_stores.opening import memory_beside_stores
from instep_workers.loading.load import HostLayers, find_model
from instep_workers.planning.gpus import GpuSpec

_log = logging.getLogger(__name__)


def with_gpu_layers(config: EngineConfig, backend: Backend) -> EngineConfig:
    """Resolves `gpu_layers` to a number, or to None for a model that stays whole."""
    if not devices.on_gpu(backend) or config.ranks > 1:
        return replace(config, gpu_layers=None)
    # Imported late, since it brings the GPU's back end with it.
    from instep_workers.planning.planner import Planner

    # All of its memory, not what is free: a replacement must split alike to give the same bits.
    gpu, (_, total) = backend.gpu, backend.gpu.memory()
    spec = GpuSpec(gpu.name, total, gpu.capability or OLDEST_CAPABILITY)
    planner = Planner(find_model(config), config, spec)
    if (count := planner.gpu_layers()) is not None:
        chosen = not isinstance(config.gpu_layers, int)
        _log.log(
            logging.WARNING if config.gpu_layers is None else logging.INFO,
            "%s: %d of its %d layers run on the %s, and the rest on the CPU (--gpu-layers %d)",
            f"{config.model} {'does not fit the GPU whole' if chosen else 'is split'}",
            count,
            planner.layers,
            gpu.name,
            count,
        )
    return replace(config, gpu_layers=count)


class HostCache:
    """The layout of the cache of the layers on the CPU, and what host memory has room for."""

    def __init__(self, layers: HostLayers, config: EngineConfig, beside: CacheLayout) -> None:
        """One page table serves both sides, so it has the groups of the GPU's layout."""
        self._layers = layers
        self.layout = spread_layout(layers.cache_layers, beside.kv_dtype, beside.windows)
        context = layers.model.max_context
        self.room = size_cache(self.layout, config, context, memory_beside_stores(config))

    def start(self, size: CacheSize, taps: Collection[int]) -> "HostStage":
        """`size` is what both sides have room for."""
        backend = self._layers.backend
        memory, storage = reserve_cache(backend, self.layout, size)
        program = backend.compile(partial(self._layers.model.forward, taps=taps), memory)
        return HostStage(self._layers, self.layout, memory, program, storage.copy_page)


@dataclass(frozen=True, slots=True)
class HostStage:
    """The compiled layers on the CPU, and their cache."""

    layers: HostLayers
    layout: CacheLayout
    memory: CacheMemory
    program: Program
    copy_page: Callable[[int, int], None]

    def joined(self, storage: Storage) -> Storage:
        """The GPU's pools, in which a number now stands for a page or a slot on each side."""

        def copy_page(source: int, destination: int) -> None:
            storage.copy_page(source, destination)
            self.copy_page(source, destination)

        slot_bytes = storage.slot_bytes + self.layout.slot_bytes
        return replace(storage, copy_page=copy_page, slot_bytes=slot_bytes)
