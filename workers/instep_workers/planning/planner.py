"""Adds up what a layout takes on each GPU, and finds the smallest one that fits."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import text_config
from instep_core.config import MAX_RANKS, EngineConfig
from instep_core.errors import ConfigError
from instep_workers.kv_cache.layout import CacheLayout, kv_dtype_for, plan_layout, spread_layout
from instep_workers.kv_cache.sizing import CacheSize, common_size, context_limit, size_cache
from instep_workers.planning.gpus import GpuSpec
from instep_workers.planning.trace import MetaRank

# Allowances for what no trace sees: CUDA's context and the allocator's slack, and on several ranks
# NCCL's buffers.
_CUDA_BYTES = 2**30
_NCCL_BYTES = 2**30
_GPUS_PER_MACHINE = 8
# Without --max-context, a layout fits if its cache holds a request of this many tokens.
_USEFUL_CONTEXT = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """Bytes and launches are those of the fullest rank. See `StepCounts` for the steps'."""

    tensor_parallel: int
    pipeline_parallel: int
    even_heads: bool
    """Whether every tensor-parallel rank has as many heads."""
    fits: bool
    usable_bytes: int
    """The GPU's memory within --gpu-memory-fraction."""
    weight_bytes: int
    step_bytes: int
    graph_bytes: int
    spare_bytes: int
    overhead_bytes: int
    free_bytes: int
    """What those five leave for the cache. Negative if they are too much."""
    exchanged_bytes: int
    decode_launches: int
    cache_tokens: int
    max_context: int
    max_running: int
    sliding_window: int | None
    """Of the layers that have one. They keep no more, so a context can exceed `cache_tokens`."""

    @property
    def flags(self) -> str:
        stages = self.pipeline_parallel
        pipeline = f" --pipeline-parallel {stages}" if stages > 1 else ""
        return f"--tensor-parallel {self.tensor_parallel}{pipeline}"


class Planner:
    """Plans one model with one set of settings on one kind of GPU."""

    def __init__(
        self, files: ModelFiles, config: EngineConfig, gpu: GpuSpec, *, allowances: bool = True
    ) -> None:
        self._allowances = allowances
        self._files, self._config, self._gpu = files, replace(config, device="cuda"), gpu
        self._usable = int(gpu.memory * config.gpu_memory_fraction)
        self._plans: dict[tuple[int, int], Plan] = {}

    def plan(self, tensor_parallel: int, pipeline_parallel: int = 1) -> Plan:
        """Raises ConfigError if the model cannot be sharded so."""
        key = tensor_parallel, pipeline_parallel
        if key not in self._plans:
            self._plans[key] = self._plan(self._config_for(*key))
        return self._plans[key]

    def smallest(self) -> Plan | None:
        """On the fewest GPUs: those of one machine, then whole machines.

        In one machine, sizes that divide the heads unevenly come last: every gather of theirs is
        padded and copied.
        """
        step = _GPUS_PER_MACHINE
        in_one = sorted(range(1, step + 1), key=self._splits_unevenly)
        for count in (*in_one, *range(2 * step, MAX_RANKS + 1, step)):
            if self._all_weight_bytes / count + _CUDA_BYTES < self._usable:
                plan = next(self._plans_on(count), None)
                if plan and plan.fits:
                    return plan
        return None

    @cached_property
    def _all_weight_bytes(self) -> int:
        if whole := self._plans.get((1, 1)):
            return whole.weight_bytes
        return MetaRank(self._files, self._config_for(1, 1), self._gpu, 0).weight_bytes

    def _splits_unevenly(self, ranks: int) -> bool:
        """False for more ranks than heads, which can only be stages."""
        settings = text_config(self._files.config)
        heads = settings.get("num_attention_heads") or 0
        kv_heads = settings.get("num_key_value_heads") or heads
        return ranks <= heads and bool(heads % ranks or (kv_heads % ranks and ranks % kv_heads))

    def _config_for(self, tensor_parallel: int, pipeline_parallel: int) -> EngineConfig:
        return replace(
            self._config, tensor_parallel=tensor_parallel, pipeline_parallel=pipeline_parallel
        )

    def _plans_on(self, count: int) -> Iterator[Plan]:
        """The widest tensor group first, since stages make no stream faster."""
        for width in range(min(count, _GPUS_PER_MACHINE), 0, -1):
            if count % width == 0:
                try:
                    yield self.plan(width, count // width)
                except ConfigError:
                    continue

    def _plan(self, config: EngineConfig) -> Plan:
        # The first rank of each stage, since it gets the larger shard of whatever is uneven.
        firsts = range(0, config.ranks, config.tensor_parallel)
        ranks = [MetaRank(self._files, config, self._gpu, rank) for rank in firsts]
        model_context = ranks[0].model.max_context
        context = context_limit(config, model_context)
        whole = plan_layout([x for rank in ranks for x in rank.cache_layers], kv_dtype_for(config))
        overhead = _CUDA_BYTES + _NCCL_BYTES * (config.ranks > 1) if self._allowances else 0

        stages, sizes = [], []
        for rank in ranks:
            layout = whole
            if config.ranks > 1:
                layout = spread_layout(rank.cache_layers, whole.kv_dtype, whole.windows)
            counts = rank.trace(layout)
            taken = rank.weight_bytes + counts.step_bytes + counts.graph_bytes + overhead
            free = self._usable - taken - counts.spare_bytes
            stages.append(asdict(counts) | {"weight_bytes": rank.weight_bytes, "free_bytes": free})
            sizes.append(_cache_size(layout, config, model_context, free))
        size = common_size(sizes)
        wanted = min(config.max_context or _USEFUL_CONTEXT, config.cache_tokens or context, context)
        return Plan(
            tensor_parallel=config.tensor_parallel,
            pipeline_parallel=config.pipeline_parallel,
            even_heads=not self._splits_unevenly(config.tensor_parallel),
            fits=size.max_context >= wanted,
            usable_bytes=self._usable,
            overhead_bytes=overhead,
            cache_tokens=size.tokens,
            max_context=size.max_context,
            max_running=size.max_running,
            sliding_window=max(filter(None, whole.windows), default=None),
            **min(stages, key=lambda stage: stage["free_bytes"]),
        )


def _cache_size(layout: CacheLayout, config: EngineConfig, context: int, free: int) -> CacheSize:
    try:
        return size_cache(layout, config, context, max(free, 0), dedicated=True, overlaps=True)
    except ConfigError:
        return CacheSize(pages=0, tokens=0, max_context=0, max_running=0, max_drafts=0)
