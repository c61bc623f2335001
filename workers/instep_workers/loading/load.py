"""Finds a model's files, checks that it fits, and loads it onto a back end."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from instep_core.checkpoint.model_files import ModelFiles, resolve_model
from instep_core.config import EngineConfig
from instep_kernels.cache_layers import KvLayer, StateLayer
from instep_kernels.ops import Backend
from instep_kernels.quantization.blocks import BLOCK_KINDS
from instep_workers.hardware import devices, host
from instep_workers.layers.decoder import Decoder
from instep_workers.loading.footprint import check_fits, loaded_bytes, log_conversions
from instep_workers.loading.source import ModelSource
from instep_workers.models.registry import check_supported
from instep_workers.sharding.ranks import ALONE, Ranks
from instep_workers.sharding.shard import Shard

# Saving a model again, or elsewhere, changes these and no answer.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model on a back end, with the cache layers that it needs."""

    model: Decoder
    cache_layers: Sequence[KvLayer | StateLayer]
    """Those of this rank."""
    identity: Mapping[str, object]
    """Equal for two loads that compute the same bits."""
    files: ModelFiles


def find_model(config: EngineConfig) -> ModelFiles:
    return resolve_model(config.model, config.revision, check=check_supported, mmproj=config.mmproj)


def load_model(config: EngineConfig, backend: Backend, ranks: Ranks = ALONE) -> LoadedModel:
    files = find_model(config)
    source, shard = ModelSource(files, config), ranks.shard
    _check_room(source, config, backend, ranks)
    if shard.leads:
        log_conversions(source.tensors, config, backend.block_kinds)
    total = len(source.tensors)
    # `disable=False` would override TQDM_DISABLE.
    quiet: dict[str, Any] = {} if shard.leads else {"disable": True}
    with tqdm(total=total, desc="Loading weights", unit=" tensors", **quiet) as bar:
        model, state = source.build(shard, backend, bar.update)
        bar.total = bar.n  # The model may have left out some on purpose.
    checksums: dict[str, str] = {}
    for some in ranks.all_gather_object(state.checksums):
        checksums |= some
    identity = {
        "config": {k: v for k, v in files.config.items() if k not in _INCIDENTAL_KEYS},
        "images": files.preprocessor_config,
        "tensors": [checksums],  # Training folders store a digest of this form.
        "precision": config.quantize or config.dtype,
    }
    if source.uses_long_factors():
        identity["rope_factors"] = "long"
    return LoadedModel(model, state.cache_layers, identity, files)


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
