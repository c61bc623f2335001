"""Finds a model's files and builds it on a back end."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm
from transformers import AutoConfig

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.gguf.file import StoredTensor
from instep_core.model_files import ModelFiles, resolve_model
from instep_kernels.cache_layers import KvLayer, StateLayer
from instep_kernels.ops import Backend
from instep_workers import host
from instep_workers.loading.checkpoint import Entry, FileCheckpoint, safetensors_entries
from instep_workers.loading.footprint import check_fits, log_conversions
from instep_workers.loading.gguf_entries import gguf_entries
from instep_workers.loading.parts import Assembly, Parts
from instep_workers.models.decoder import Decoder, ModelConfig
from instep_workers.models.registry import builder_for, check_supported

# Saving a model again, or elsewhere, changes these and no answer.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")
# Tensors that no answer depends on: drafting layers, encoders of sound, Qwen3.5's of images, and
# buffers that older versions of transformers saved.
_SPARE = re.compile(
    r"(model\.)?(mtp|audio_tower|embed_audio|visual)\.|.*\.(inv_freq|position_ids)$"
)


@dataclass(frozen=True, slots=True)
class LoadedModel:
    model: Decoder
    cache_layers: Sequence[KvLayer | StateLayer]
    identity: Mapping[str, object]
    """Equal for two loads that compute the same bits."""
    files: ModelFiles


def load_model(config: EngineConfig, backend: Backend) -> LoadedModel:
    files = resolve_model(
        config.model, config.revision, check=check_supported, mmproj=config.mmproj
    )
    build = builder_for(files.config)
    model_config = read_config(config.model, files.config)
    entries = list_entries(files)
    needed = _needed_tensors(entries)
    check_fits(needed, config, host.free_memory())
    log_conversions(needed, config)
    with tqdm(total=len(needed), desc="Loading weights", unit=" tensors") as bar:
        assembly = Assembly(
            checkpoint=FileCheckpoint(entries),
            backend=backend,
            config=config,
            preprocessor=files.preprocessor_config,
            on_read=bar.update,
        )
        try:
            model = build(model_config, Parts(assembly))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise bad_config(config.model, error) from error
        refuse_unused(assembly)
        bar.total = bar.n  # The model may have left out some on purpose.
    identity = {
        "config": {k: v for k, v in files.config.items() if k not in _INCIDENTAL_KEYS},
        "images": files.preprocessor_config,
        "tensors": assembly.checksums,
        "precision": config.quantize or config.dtype,
    }
    return LoadedModel(model, assembly.cache_layers, identity, files)


def check_workers_fit(files: ModelFiles, config: EngineConfig) -> None:
    """For before any worker starts: loading together, each would count all free memory its own."""
    tensors = _needed_tensors(list_entries(files))
    check_fits(tensors, config, host.free_memory(), config.host_workers)


def _needed_tensors(entries: Mapping[str, Entry]) -> list[StoredTensor]:
    return [entry.stored for name, entry in entries.items() if not _SPARE.match(name)]


def list_entries(files: ModelFiles) -> dict[str, Entry]:
    if files.gguf:
        return gguf_entries(files.config, files.gguf, files.projector)
    return safetensors_entries(files.weight_files)


def refuse_unused(assembly: Assembly) -> None:
    """Leaving out a bias, a norm or a layer would give wrong answers that look right."""
    unused = sorted(
        name
        for name in assembly.checkpoint.names
        if name not in assembly.checksums
        and not name.startswith(tuple(assembly.ignored))
        and not _SPARE.match(name)
    )
    if unused:
        more = f" and {len(unused) - 1} more tensors" if unused[1:] else ""
        raise ConfigError(
            f"The weights of {assembly.config.model} hold {unused[0]!r}{more}, for which its "
            "configuration has no use. The files may be from different models, or from a variant "
            "of the architecture that is not supported."
        )


def read_config(model: str, saved: Mapping[str, Any]) -> ModelConfig:
    """Fills in defaults and older spellings. It uses transformers' own classes only."""
    try:
        return AutoConfig.for_model(**json.loads(json.dumps(saved), object_hook=_special_float))
    except Exception as error:
        raise bad_config(model, error) from error


def _special_float(value: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers saves it as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def bad_config(model: str, error: Exception) -> ConfigError:
    cause = " ".join(str(error).split())
    return ConfigError(
        f"The configuration of {model} is not valid: {type(error).__name__}: {cause}"
    )
