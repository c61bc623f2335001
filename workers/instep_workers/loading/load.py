"""Finds a model's files and builds it on a back end."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm
from transformers import AutoConfig

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.model_files import resolve_model
from instep_kernels.cache_layers import KvLayer, StateLayer
from instep_kernels.ops import Backend
from instep_workers.loading.checkpoint import SafetensorsCheckpoint
from instep_workers.loading.parts import Assembly, Parts
from instep_workers.models.decoder import Decoder, ModelConfig
from instep_workers.models.registry import builder_for, check_supported

_log = logging.getLogger(__name__)

# Saving a model again, or elsewhere, changes these and no answer.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")


@dataclass(frozen=True, slots=True)
class LoadedModel:
    model: Decoder
    cache_layers: Sequence[KvLayer | StateLayer]
    identity: Mapping[str, object]
    """Equal for two loads that compute the same bits."""


def load_model(config: EngineConfig, backend: Backend) -> LoadedModel:
    files = resolve_model(config.model, config.revision, check=check_supported)
    build = builder_for(files.config)
    model_config = _read_config(config.model, files.config)
    checkpoint = SafetensorsCheckpoint(files)
    with tqdm(total=len(checkpoint.names), desc="Loading weights", unit=" tensors") as bar:
        assembly = Assembly(
            checkpoint=checkpoint,
            backend=backend,
            config=config,
            preprocessor=files.preprocessor_config,
            on_read=lambda: bar.update(),
        )
        try:
            model = build(model_config, Parts(assembly))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise _bad_config(config.model, error) from error
    if unused := sorted(set(checkpoint.names) - set(assembly.checksums)):
        _log.info("%d tensors are not used, such as %s", len(unused), unused[0])
    identity = {
        "config": {k: v for k, v in files.config.items() if k not in _INCIDENTAL_KEYS},
        "tensors": assembly.checksums,
        "precision": config.quantize or config.dtype,
    }
    return LoadedModel(model, assembly.cache_layers, identity)


def _read_config(model: str, saved: Mapping[str, Any]) -> ModelConfig:
    """Fills in defaults and older spellings. It uses transformers' own classes only."""
    try:
        return AutoConfig.for_model(**saved)
    except Exception as error:
        raise _bad_config(model, error) from error


def _bad_config(model: str, error: Exception) -> ConfigError:
    cause = " ".join(str(error).split())
    return ConfigError(
        f"The configuration of {model} is not valid: {type(error).__name__}: {cause}"
    )
