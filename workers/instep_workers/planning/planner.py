"""Adds up what a layout takes on each GPU, and finds the smallest one, or the split, that fits."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from instep_core.checkpoint.draft_files import resolve_draft
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import text_config
from instep_core.config import MAX_RANKS, EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.quantization.blocks import BLOCK_KINDS
from instep_workers.kv_cache.layout import (
    CacheLayout,
    kv_dtype_for,
    plan_layout,
    split_layout,
    spread_layout,
)
from instep_workers.kv_cache.sizing import (
    USEFUL_CONTEXT,
    CacheSize,
    common_size,
    least_context,
    size_cache,
)
from instep_workers.layers.weight_loader import LoadState
from instep_workers.loading.footprint import loaded_bytes
from instep_workers.models.registry import check_supported
from instep_workers.planning.gpus import GpuSpec
from instep_workers.planning.meta_weights import build_on_meta
from instep_workers.planning.trace import MetaRank
from instep_workers.sharding.shard import Shard
from instep_workers.speculation.drafter import target_share

# Allowances for what no trace sees: CUDA's context and the allocator's slack, and on several ranks
# NCCL's buffers.
_CUDA_BYTES = 2**30
_NCCL_BYTES = 2**30
_GPUS_PER_MACHINE = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """Bytes and launches are those of the fullest rank. See `StepCounts` for the steps'."""

    tensor_parallel: int
    pipeline_parallel: int
    layers: int
    gpu_layers: int | None
    """How many of them are on the GPU, if the rest are on the CPU."""
    even_heads: bool
    """Whether every tensor-parallel rank has as many heads."""
    fits: bool
    usable_bytes: int
    """The GPU's memory within --gpu-memory-fraction."""
    weight_bytes: int
    step_bytes: int
    graph_bytes: int
    drafter_bytes: int
    """A drafter's weights, steps and graphs."""
    image_bytes: int
    """What encoding an image holds. The encoder's weights count as the model's."""
    spare_bytes: int
    overhead_bytes: int
    free_bytes: int
    """What those seven leave for the cache. Negative if they are too much."""
    adapter_bytes: int
    """The part of `free_bytes` that LoRA adapters get."""
    exchanged_bytes: int
    decode_launches: int
    cache_tokens: int
    max_context: int
    max_running: int
    sliding_window: int | None
    """Of the layers that have one. They keep no more, so a context can exceed `cache_tokens`."""
    host_weight_bytes: int
    """Of the layers on the CPU, and the embeddings."""
    host_cache_bytes: int
    """Of those layers' cache, once it is full."""

    @property
    def flags(self) -> str:
        if self.gpu_layers is not None:
            return f"--gpu-layers {self.gpu_layers}"
        stages = self.pipeline_parallel
        pipeline = f" --pipeline-parallel {stages}" if stages > 1 else ""
        return f"--tensor-parallel {self.tensor_parallel}{pipeline}"


class Planner:
    """Plans one model with one set of settings on one kind of GPU."""

    def __init__(
        self, files: ModelFiles, config: EngineConfig, gpu: GpuSpec, *, allowances: bool = True
    ) -> None:
        if files.pooling:
            raise ConfigError(
                f"{config.model} is an embedder or a reranker, which runs whole on one GPU and has "
                "no cache to plan; expected a model that generates text."
            )
        self._allowances = allowances
        self._files, self._config, self._gpu = files, replace(config, device="cuda"), gpu
        self._usable = int(gpu.memory * config.gpu_memory_fraction)
        self._plans: dict[tuple[int, int, int | None], Plan] = {}
        draft = config.named_draft
        self._draft = resolve_draft(draft, check_supported, target=files) if draft else None

    def plan(
        self, tensor_parallel: int, pipeline_parallel: int = 1, gpu_layers: int | None = None
    ) -> Plan:
        """Raises ConfigError if the model cannot be sharded so."""
        key = tensor_parallel, pipeline_parallel, gpu_layers
        if key not in self._plans:
            self._plans[key] = self._plan(self._config_for(*key))
        return self._plans[key]

    def as_served(self) -> Plan:
        """The plan of a worker with these settings."""
        config = self._config
        return self.plan(config.tensor_parallel, config.pipeline_parallel, self.gpu_layers())

    @property
    def layers(self) -> int:
        return len(self._whole.model.layers)

    def gpu_layers(self) -> int | None:
        """What `--gpu-layers` comes to. None if the model stays whole, or if no split fits."""
        asked = self._config.gpu_layers
        if isinstance(asked, int):
            return asked if asked < self.layers else None
        if self._config.ranks > 1 or self._stays_whole():
            return None
        return self._most_layers()

    def host_layers(self, gpu_layers: int) -> LoadState:
        """What a split leaves to the CPU, from a dry run."""
        return build_on_meta(self._files, self._config, Shard.sides(gpu_layers)[0], None)[1]

    def smallest(self) -> Plan | None:
        """On the fewest GPUs: those of one machine, then whole machines.

        In one machine, sizes that divide the heads unevenly come last: every gather of theirs is
        padded and copied.
        """
        step = _GPUS_PER_MACHINE
        in_one = sorted(range(1, step + 1), key=self._splits_unevenly)
        for count in (*in_one, *range(2 * step, MAX_RANKS + 1, step)):
            if self._whole.weight_bytes / count + _CUDA_BYTES < self._usable:
                plan = next(self._plans_on(count), None)
                if plan and plan.fits:
                    return plan
        return None

    @cached_property
    def _whole(self) -> MetaRank:
        return MetaRank(self._files, self._config_for(1, 1), self._gpu, 0, self._draft)

    @cached_property
    def _image_bytes(self) -> int:
        return self._whole.image_bytes()

    def _stays_whole(self) -> bool:
        weights = self._whole.weight_bytes + self._whole.drafter_weight_bytes
        if weights > self._usable:
            return False
        if self._config.gpu_layers == "auto":
            return self.plan(1).fits
        # A split is far slower, so nobody gets one unasked just for a longer context.
        if weights <= self._usable // 2:
            return True
        return self.plan(1).fits or self.plan(1).max_context >= USEFUL_CONTEXT

    def _most_layers(self) -> int | None:
        """A search that starts where equal layers would fill the GPU, since each try is a trace."""
        fitting, too_many = self._whole.together, self.layers
        if fitting >= too_many or not (least := self.plan(1, 1, fitting)).fits:
            return None
        count, stride = fitting + least.free_bytes * self.layers // self._whole.weight_bytes, 1
        while too_many - fitting > 1:
            if not fitting < count < too_many:
                count = (fitting + too_many) // 2
            if self.plan(1, 1, count).fits:
                fitting, count = count, count + stride
            else:
                too_many, count = count, count - stride
            stride *= 2
        return fitting

    def _splits_unevenly(self, ranks: int) -> bool:
        """False for more ranks than heads, which can only be stages."""
        settings = text_config(self._files.config)
        heads = settings.get("num_attention_heads") or 0
        kv_heads = settings.get("num_key_value_heads") or heads
        return ranks <= heads and bool(heads % ranks or (kv_heads % ranks and ranks % kv_heads))

    def _config_for(
        self, tensor_parallel: int, pipeline_parallel: int, gpu_layers: int | None = None
    ) -> EngineConfig:
        return replace(
            self._config,
            tensor_parallel=tensor_parallel,
            pipeline_parallel=pipeline_parallel,
            gpu_layers=gpu_layers,
        )

    def _plans_on(self, count: int) -> Iterator[Plan]:
        """The widest tensor group first, since stages make no stream faster."""
        for width in range(min(count, _GPUS_PER_MACHINE), 0, -1):
            if count % width == 0:
                try:
                    yield self.plan(width, count // width)
                except ConfigError:
                    continue

    def _ranks(self, config: EngineConfig) -> list[MetaRank]:
        """The first of each stage, since it gets the larger shard of whatever is uneven."""
        if config.ranks == 1 and config.gpu_layers is None:
            return [self._whole]
        firsts = range(0, config.ranks, config.tensor_parallel)
        return [MetaRank(self._files, config, self._gpu, rank, self._draft) for rank in firsts]

    def _plan(self, config: EngineConfig) -> Plan:
        ranks = self._ranks(config)
        split = config.gpu_layers if isinstance(config.gpu_layers, int) else None
        host = self.host_layers(split) if split else None
        host_layers = host.cache_layers if host else []
        leader = ranks[0]
        model_context, taps = (
            leader.model.max_context,
            leader.drafter.taps if leader.drafter else (),
        )
        cached = [layer for rank in ranks for layer in rank.cache_layers]
        kv_dtype = kv_dtype_for(config, on_gpu=True)
        whole = (
            split_layout(cached, host_layers, kv_dtype) if host else plan_layout(cached, kv_dtype)
        )
        overhead = _CUDA_BYTES + _NCCL_BYTES * (config.ranks > 1) if self._allowances else 0

        stages, sizes = [], []
        for rank in ranks:
            layout = whole
            if config.ranks > 1:
                layout = spread_layout(rank.cache_layers, whole.kv_dtype, whole.windows)
            counts = rank.trace(layout, taps)
            held = {
                "weight_bytes": rank.weight_bytes,
                "drafter_bytes": rank.drafter_bytes(layout),
                "image_bytes": self._image_bytes if rank is leader and rank.model.vision else 0,
            }
            steps = counts.step_bytes + counts.graph_bytes + counts.spare_bytes
            free = self._usable - sum(held.values()) - steps - overhead
            stages.append(asdict(counts) | held | {"free_bytes": free})
            room = target_share(max(free, 0), layout, rank.drafter)
            sizes.append(_cache_size(layout, config, model_context, room, overlaps=not host))
        host_cache_bytes = 0
        if host:
            # The host is taken to have as much memory as the GPU's cache calls for.
            layout = spread_layout(host_layers, whole.kv_dtype, whole.windows)
            sizes.append(_cache_size(layout, config, model_context, sys.maxsize, overlaps=False))
            size = common_size(sizes)
            host_cache_bytes = size.pages * layout.page_bytes + size.slots * layout.slot_bytes
        size = common_size(sizes)
        return Plan(
            tensor_parallel=config.tensor_parallel,
            pipeline_parallel=config.pipeline_parallel,
            layers=len(leader.model.layers),
            gpu_layers=split,
            even_heads=not self._splits_unevenly(config.tensor_parallel),
            fits=size.max_context >= least_context(config, model_context),
            usable_bytes=self._usable,
            overhead_bytes=overhead,
            adapter_bytes=size.adapter_bytes,
            cache_tokens=size.tokens,
            max_context=size.max_context,
            max_running=size.max_running,
            sliding_window=max(filter(None, whole.windows), default=None),
            host_weight_bytes=round(loaded_bytes(host.kept, config, BLOCK_KINDS)) if host else 0,
            host_cache_bytes=host_cache_bytes,
            **min(stages, key=lambda stage: stage["free_bytes"]),
        )


def _cache_size(
    layout: CacheLayout, config: EngineConfig, context: int, free: int, *, overlaps: bool
) -> CacheSize:
    try:
        return size_cache(layout, config, context, free, dedicated=True, overlaps=overlaps)
    except ConfigError:
        return CacheSize(pages=0, tokens=0, max_context=0, max_running=0, max_drafts=0)
