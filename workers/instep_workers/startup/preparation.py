"""Sizes and allocates one rank's KV cache, and compiles its shard of the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch

from instep_core.config import EngineConfig
from instep_kernels.cache_layers import Q8_0, CacheLayer, KvLayer
from instep_kernels.ops import Backend, Compile
from instep_workers.hardware import devices
from instep_workers.kv_cache.layout import (
    CacheLayout,
    kv_dtype_for,
    plan_layout,
    split_layout,
    spread_layout,
)
from instep_workers.kv_cache.profile_run import ProfileRun, profiled_outputs
from instep_workers.kv_cache.reserve import reserve_cache
from instep_workers.kv_cache.sizing import CacheSize, common_size, size_cache
from instep_workers.kv_cache.storage import Storage
from instep_workers.kv_stores.opening import memory_beside_stores
from instep_workers.loading.load import LoadedModel
from instep_workers.parallel.group import GroupMember
from instep_workers.parallel.lockstep import GpuLockstep
from instep_workers.parallel.stage import Stage
from instep_workers.sharding.ranks import Ranks
from instep_workers.speculation.drafter import DraftSource, TargetCache, target_share
from instep_workers.startup.offload import HostCache, HostStage
from instep_workers.startup.travel import TravelPlan, plan_travel

# How much padding may enlarge a page for the sake of an attention library.
_MAX_PAGE_GROWTH = 1.1


@dataclass(frozen=True, slots=True)
class PreparedRank:
    """One rank's compiled model and its cache."""

    stage: Stage
    storage: Storage
    size: CacheSize
    target_cache: TargetCache
    travel: TravelPlan
    host: HostStage | None
    """The stage before `stage`, in a model that is split between the CPU and a GPU."""


def prepare(
    loaded: LoadedModel,
    backend: Backend,
    config: EngineConfig,
    draft: DraftSource | None,
    ranks: Ranks,
) -> PreparedRank:
    model = loaded.model
    taps = ranks.all_gather_object(draft.taps if draft else ())[0]
    forward = partial(model.forward, follow=draft.follow if draft else None, taps=taps)
    kv_dtype = kv_dtype_for(config, on_gpu=devices.on_gpu(backend))
    layout = _fit_layout(backend, _plan_layout(loaded, kv_dtype, draft, ranks))
    input_width = model.input_width(taps)

    own = ProfileRun(
        forward=forward,
        layout=layout,
        rows=config.largest_step,
        outputs=profiled_outputs(config),
        input_widths=[input_width] if input_width else [],
    )
    profile_runs = [own, *(draft.profile_runs(layout, config) if draft else ())]
    vision = model.vision if ranks.shard.leads else None
    room = lockstep = None
    if devices.on_gpu(backend):
        # Imported late, since it needs Triton.
        from instep_workers.startup.memory_profile import cache_room

        if isinstance(ranks, GroupMember) and ranks.communicator:
            lockstep = GpuLockstep(backend, ranks.communicator, ranks.shard)
        room = cache_room(backend, config, profile_runs, vision, lockstep)
    free_bytes = memory_beside_stores(config) // ranks.on_host if room is None else room
    drafter_bytes = draft.own_token_bytes if draft else 0
    own_bytes = target_share(free_bytes, layout, draft)
    dedicated = room is not None
    overlaps = backend.overlaps and not loaded.host
    own_size = size_cache(layout, config, model.max_context, own_bytes, dedicated, overlaps)
    sizes, slot_bytes = zip(*ranks.all_gather_object((own_size, layout.slot_bytes)), strict=True)
    host_cache = HostCache(loaded.host, config, layout) if loaded.host else None
    size = common_size([*sizes, host_cache.room] if host_cache else sizes)
    layouts = [layout, host_cache.layout] if host_cache else [layout]
    size = replace(
        size,
        cache_bytes=size.pages * sum(x.page_bytes for x in layouts) + size.tokens * drafter_bytes,
        state_bytes=size.slots * sum(x.slot_bytes for x in layouts),
    )

    memory, storage = reserve_cache(backend, layout, size)
    compile_program = _compiler(backend, profile_runs, size.max_context, lockstep)
    stage = Stage(
        program=compile_program(forward, memory),
        input_width=input_width,
        last=ranks.shard.last,
        copy_page=storage.copy_page,
        lockstep=lockstep,
    )
    target_cache = TargetCache(
        memory=memory,
        config=replace(config, cache_tokens=size.tokens, max_context=size.max_context),
        free_bytes=free_bytes - own_bytes,
        dedicated=dedicated,
        compile=compile_program,
        compile_own=_compiler(backend, profile_runs, size.max_context),
    )
    host = host_cache.start(size, taps) if host_cache else None
    travel = plan_travel(_own_layers(loaded, draft), layout, memory, backend, draft, ranks, host)
    storage = host.joined(storage) if host else replace(storage, slot_bytes=max(slot_bytes))
    return PreparedRank(stage, storage, size, target_cache, travel, host)


def _compiler(
    backend: Backend,
    profile_runs: Sequence[ProfileRun],
    max_context: int,
    lockstep: GpuLockstep | None = None,
) -> Compile:
    if not devices.on_gpu(backend):
        return backend.compile
    # Imported late, since it needs Triton.
    from instep_workers.startup import graphs

    return partial(graphs.compile_with_graphs, backend, profile_runs, max_context, lockstep)


def _own_layers(loaded: LoadedModel, draft: DraftSource | None) -> list[CacheLayer]:
    return [*loaded.cache_layers, *(draft.cache_layers if draft else ())]


def _plan_layout(
    loaded: LoadedModel, kv_dtype: torch.dtype, draft: DraftSource | None, ranks: Ranks
) -> CacheLayout:
    """One page table serves all ranks, so their groups are those of the whole model."""
    own = _own_layers(loaded, draft)
    if loaded.host:
        return split_layout(own, loaded.host.cache_layers, kv_dtype)
    stages = ranks.all_gather_object(own if ranks.shard.tp_rank == 0 else [])
    whole = plan_layout(list(chain.from_iterable(stages)), kv_dtype)
    return whole if len(stages) == 1 else spread_layout(own, whole.kv_dtype, whole.windows)


def _fit_layout(backend: Backend, layout: CacheLayout) -> CacheLayout:
    """Makes pages a whole number of each layer's shares, if some attention needs that."""
    if not (devices.on_gpu(backend) and backend.attention.needs_even_strides):
        return layout
    if layout.kv_dtype == Q8_0:  # Only our own kernel reads it.
        return layout
    shares = {layer: layer.page_bytes(layout.kv_dtype) for layer in layout.kv_places}
    used = max((layout.kv_places[layer].offset + shares[layer] for layer in shares), default=1)
    unit = math.lcm(*(size for layer, size in shares.items() if isinstance(layer, KvLayer)), 64)
    even = -(-used // unit) * unit
    return (
        replace(layout, page_bytes=even) if even <= layout.page_bytes * _MAX_PAGE_GROWTH else layout
    )
