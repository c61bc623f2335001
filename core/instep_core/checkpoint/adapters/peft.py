"""Reads a folder that PEFT saved, and refuses the variants of LoRA that are not computed."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from instep_core.checkpoint.adapters.snapshot import Adapter, Floats, LowRank, check_size
from instep_core.checkpoint.adapters.tensors import factors, read_floats
from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.checkpoint.model_folder import check_weight_file, list_tensors
from instep_core.errors import ConfigError, quote

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"

_MERGE = "Merge it into the model with PEFT's merge_and_unload(), and serve that."
_NOT_COMPUTED = {
    "modules_to_save": "replaces whole modules",
    "trainable_token_indices": "replaces rows of the embedding",
    "target_parameters": "adapts experts or other bare parameters",
    "alora_invocation_tokens": "applies only after some tokens (aLoRA)",
    "layer_replication": "repeats layers",
    "lora_bias": "adds a bias",
}
# PEFT names each variant `use_*` or `*_config`, so one that it adds later is refused too.
_VARIANT = re.compile(r"use_.*|.*_config")
_PLAIN_VARIANTS = {"use_rslora", "use_dora", "eva_config", "runtime_config", "megatron_config"}
# The others take their starting values out of the base's weights, or quantise those.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")

_PARTS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_PART = re.compile(rf"(?:base_model\.model\.)?(.+)\.({'|'.join(map(re.escape, _PARTS))})")
# PEFT saves these two beside an adapter of either, or when the vocabulary was resized.
_BASE_COPY = re.compile(r"(?:.+\.)?(embed_tokens|embeddings|lm_head)(?:\.base_layer)?\.weight")
_SAMPLED_COLUMNS = 4
_ROWS_AT_ONCE = 4096


def read_peft(folder: Path, config: Mapping[str, Any]) -> Adapter:
    refuse_variants(config)
    check_weight_file(folder / WEIGHTS)
    parts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    samples = {}
    for name, stored in list_tensors(folder / WEIGHTS).items():
        if part := _PART.fullmatch(name):
            parts[part[1]][_PARTS[part[2]]] = stored
        elif (copy := _BASE_COPY.fullmatch(name)) and len(stored.shape) == 2 and stored.size:
            samples[copy[1]] = _first_columns(name, stored)
        else:
            raise ConfigError(f"It holds {quote(name, 200)}, which is no LoRA matrix. {_MERGE}")
    check_size(sum(stored.size for own in parts.values() for stored in own.values()))
    modules = {name: _module(name, own, config) for name, own in parts.items()}
    return Adapter(modules, base_samples=samples)


def refuse_variants(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ConfigError(f"Its peft_type is {quote(kind)}; expected 'LORA'. {_MERGE}")
    start = config.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
        raise ConfigError(
            f"Its init_lora_weights is {quote(start)}, so it was trained on altered base weights. "
            "Convert it as you save it, with PEFT's path_initial_model_for_weight_conversion, "
            "or merge it into the model."
        )
    for key, value in config.items():
        if value and key in _NOT_COMPUTED:
            raise ConfigError(
                f"It sets {key} to {quote(value)}, and so {_NOT_COMPUTED[key]}, which is not "
                f"supported. {_MERGE}"
            )
        if value and _VARIANT.fullmatch(key) and key not in _PLAIN_VARIANTS:
            raise ConfigError(f"It sets {quote(key)}, a variant that is not supported. {_MERGE}")


def _first_columns(name: str, stored: StoredTensor) -> Floats:
    rows, pieces = stored.shape[0], []
    for first in range(0, rows, _ROWS_AT_ONCE):
        piece = read_floats(name, stored.rows(first, min(_ROWS_AT_ONCE, rows - first)))
        pieces.append(piece.items[:, :_SAMPLED_COLUMNS].copy())
    return Floats.of(stored.kind, np.concatenate(pieces))


def _module(name: str, stored: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> LowRank:
    parts = {part: read_floats(name, tensor) for part, tensor in stored.items()}
    a, b = factors(name, parts)
    if (rank := _setting(config, "r", "rank_pattern", name)) != a.shape[0]:
        raise ConfigError(
            f"{name} has the rank {a.shape[0]}, but {CONFIG} gives it {rank:g}. "
            "The two files are not from one save."
        )
    magnitude = parts.get("magnitude")
    if bool(config.get("use_dora")) != bool(magnitude):
        raise ConfigError(
            f"{name} has {'a' if magnitude else 'no'} magnitude vector, which use_dora in "
            f"{CONFIG} contradicts. The two files are not from one save."
        )
    alpha = _setting(config, "lora_alpha", "alpha_pattern", name)
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return LowRank(a, b, scale, magnitude and replace(magnitude, shape=(magnitude.items.size,)))


def _setting(config: Mapping[str, Any], key: str, patterns_key: str, module: str) -> float:
    """The value of the first pattern that matches the name's end from a dot, or the usual one."""
    patterns = config.get(patterns_key) or {}
    if not isinstance(patterns, dict):
        raise ConfigError(f"Its {patterns_key} is {quote(patterns)}; expected an object.")
    value = config.get(key, 8)
    for pattern, own in patterns.items():
        try:
            matches = re.match(rf"(.*\.)?({pattern})$", module)
        except re.error as error:
            raise ConfigError(
                f"Its {patterns_key} has {quote(pattern)}, which is no regular expression: {error}."
            ) from error
        if matches:
            key, value = patterns_key, own
            break
    if type(value) not in (int, float) or not abs(value) < 2**32:
        raise ConfigError(f"Its {key} gives {module} {quote(value)}; expected a number.")
    return float(value)
