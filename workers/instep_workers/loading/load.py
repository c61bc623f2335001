"""Finds a model's files, checks that it fits, and loads it onto a back end."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tqdm import tqdm

from instep_core.checkpoint.model_files import ModelFiles, resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import KvLayer, StateLayer
from instep_kernels.ops import Backend
from instep_kernels.quantization.blocks import BLOCK_KINDS
from instep_workers.hardware import devices, host
from instep_workers.layers.adapters import AdapterSlots, StageAdapters
from instep_workers.layers.decoder import Decoder, ModelConfig
from instep_workers.layers.weight_loader import LoadState, WeightLoader
from instep_workers.loading.footprint import (
    check_fits,
    check_host_layers_fit,
    loaded_bytes,
    log_conversions,
)
from instep_workers.loading.source import ModelSource
from instep_workers.models.registry import check_supported
from instep_workers.sharding.ranks import ALONE, Ranks
from instep_workers.sharding.shard import Shard

_Model = TypeVar("_Model")

# Saving a model again, or elsewhere, changes these and no answer.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")
# Some releases of this numerics version run these GGUF types as Q8_0, which gives other bits.
_ONCE_CONVERTED = {"Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"}


@dataclass(frozen=True, slots=True)
class HostLayers:
    """The embeddings and first layers of a split model: a pipeline stage on the CPU."""

    model: Decoder
    cache_layers: Sequence[KvLayer | StateLayer]
    backend: Backend


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model on a back end, with the cache layers that it needs."""

    model: Decoder
    cache_layers: Sequence[KvLayer | StateLayer]
    """Those of this rank."""
    identity: Mapping[str, object]
    """Equal for two loads that compute the same bits."""
    files: ModelFiles
    host: HostLayers | None = None
    """In a model that is split with the CPU, the stage before `model`."""
    adapters: AdapterSlots = field(default_factory=AdapterSlots)


def find_model(config: EngineConfig) -> ModelFiles:
    files = resolve_model(config.model, config.revision, check_supported, config.mmproj)
    if config.first_model is None or files.gguf:
        return files
    # Routers go on preparing images by the first model's settings, which new weights may lack.
    first = resolve_model(*config.first_model, weights=False)
    return replace(files, preprocessor_config=first.preprocessor_config)


def load_model(config: EngineConfig, backend: Backend, ranks: Ranks = ALONE) -> LoadedModel:
    files = find_model(config)
    source, shard = ModelSource(files, config), ranks.shard
    _check_room(source, config, backend, ranks)
    if shard.leads:
        log_conversions(source.tensors, config, backend.block_kinds)
    model, state, adapters = _build(source, shard, backend, "Loading weights", shown=shard.leads)
    identity = _identity(source, files, config, ranks.all_gather_object(state.checksums))
    return LoadedModel(model, state.cache_layers, identity, files, adapters=AdapterSlots(adapters))


def load_whole(
    files: ModelFiles,
    config: EngineConfig,
    backend: Backend,
    builder: Callable[[ModelConfig, WeightLoader], _Model],
) -> tuple[_Model, Sequence[KvLayer | StateLayer], Mapping[str, object]]:
    """Any kind of model on one rank, with its cache layers and its identity."""
    source = ModelSource(files, config)
    _check_room(source, config, backend, ALONE)
    log_conversions(source.tensors, config, backend.block_kinds)
    with tqdm(total=len(source.tensors), desc="Loading weights", unit=" tensors") as bar:
        model, state = source.build_with(builder, ALONE.shard, backend, bar.update)
        bar.total = bar.n
    return model, state.cache_layers, _identity(source, files, config, [state.checksums])


def load_split(
    config: EngineConfig, cpu: Backend, backend: Backend, gpu_layers: int
) -> LoadedModel:
    """The last `gpu_layers` layers, the head and any image encoder on `backend`, and the rest on
    `cpu`."""
    files = find_model(config)
    source, (first, last) = ModelSource(files, config), Shard.sides(gpu_layers)
    check_host_layers_fit(source.weights(first), config, cpu.block_kinds, host.free_memory())
    if devices.on_gpu(backend):
        needed = loaded_bytes(source.weights(last), config, backend.block_kinds)
        if needed > (room := max(devices.free_gpu_bytes(backend, config), 0)):
            raise ConfigError(
                f"With --gpu-layers {gpu_layers}, the weights of {config.model} need "
                f"{devices.gib(needed)} of the {backend.gpu.name}, but {devices.gib(room)} are "
                f"free within --gpu-memory-fraction {config.gpu_memory_fraction:g}. "
                "Free some, or lower --gpu-layers."
            )
    log_conversions(source.tensors, config, {*cpu.block_kinds} & {*backend.block_kinds})
    model, state, adapters = _build(source, last, backend, "Loading the GPU's weights")
    before, its_state, its_adapters = _build(source, first, cpu, "Loading the CPU's weights")
    identity = _identity(source, files, config, [its_state.checksums, state.checksums])
    on_host = HostLayers(before, its_state.cache_layers, cpu)
    both = AdapterSlots(its_adapters, adapters)
    return LoadedModel(model, state.cache_layers, identity, files, on_host, both)


def _build(
    source: ModelSource, shard: Shard, backend: Backend, title: str, *, shown: bool = True
) -> tuple[Decoder, LoadState, StageAdapters]:
    # `disable=False` would override TQDM_DISABLE.
    quiet: dict[str, Any] = {} if shown else {"disable": True}
    with tqdm(total=len(source.tensors), desc=title, unit=" tensors", **quiet) as bar:
        model, state = source.build(shard, backend, bar.update)
        bar.total = bar.n  # The model may have left out some on purpose.
    adapters = StageAdapters(state.modules, backend)
    return replace(model, sites=adapters.sites), state, adapters


def _identity(
    source: ModelSource,
    files: ModelFiles,
    config: EngineConfig,
    each_shard: Sequence[Mapping[str, str]],
) -> Mapping[str, object]:
    checksums = {name: checksum for some in each_shard for name, checksum in some.items()}
    identity = {
        "config": {k: v for k, v in files.config.items() if k not in _INCIDENTAL_KEYS},
        "images": files.preprocessor_config,
        "tensors": [checksums],  # Training folders store a digest of this form.
        "precision": config.quantize or config.dtype,
    }
    kinds = {tensor.kind for tensor in source.tensors} & _ONCE_CONVERTED
    if kinds and (config.dtype == "auto" or config.quantize):
        identity["kept"] = sorted(kinds)
    if source.uses_long_factors():
        identity["rope_factors"] = "long"
    return identity


def check_workers_fit(files: ModelFiles, config: EngineConfig) -> None:
    """Checks memory before any worker starts: loading together, each would count all that is
    free."""
    weights = sum(_each_rank(ModelSource(files, config), config), Counter[str]())
    if devices.resolve_device(config.device) == "cpu":
        check_fits(weights, config, BLOCK_KINDS, host.free_memory(), config.host_workers)


def _each_rank(source: ModelSource, config: EngineConfig) -> list[Counter[str]]:
    return [source.weights(Shard.of(config, rank)) for rank in range(config.ranks)]


def _check_room(source: ModelSource, config: EngineConfig, backend: Backend, ranks: Ranks) -> None:
    own, kernels = source.weights(ranks.shard), backend.block_kinds

    def most_bytes(settings: EngineConfig) -> float:
        shards = [own] if settings is config else _each_rank(source, settings)
        return max(loaded_bytes(weights, settings, kernels) for weights in shards)

    # Measured before the all-gather, after which the ranks begin to fill it.
    free_bytes = host.free_memory()
    together = sum(ranks.all_gather_on_host(own), Counter[str]())
    if devices.on_gpu(backend):
        devices.check_fits_gpu(backend, config, most_bytes)
    else:
        check_fits(together, config, kernels, free_bytes)
