"""What `LLM` may be told about loading and running its model."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, get_args

from instep._api.arguments import given_options
from instep_core.config import (
    MAX_DRAFT_TOKENS,
    MAX_RANKS,
    MAX_STEP_TOKENS,
    MAX_THREADS,
    Attention,
    Device,
    DType,
    EngineConfig,
    Numerics,
    Quantization,
)
from instep_core.errors import ConfigError
from instep_router.config import RouterConfig


class Settings(TypedDict, total=False):
    """Each means what the flag of `instep serve` with that name means. Sizes are in bytes."""

    revision: str | None
    dtype: DType | None
    quantize: Quantization | None
    threads: int | None
    cache_tokens: int | None
    step_tokens: int | None
    max_context: int | None
    snapshot_memory: int | None
    mmproj: str | os.PathLike[str] | None
    encoder_cache_memory: int | None
    draft: str | os.PathLike[str] | None
    draft_tokens: int | None
    draft_layers: Sequence[int] | None
    device: Device | None
    gpu_memory_fraction: float | None
    numerics: Numerics | None
    attention: Attention | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    served_model_name: str | Sequence[str] | None
    chat_template: str | os.PathLike[str] | None
    image_hosts: Sequence[str] | None
    infill_window: int | None
    max_contexts: int | None
    context_memory: int | None
    context_idle_timeout: float | None


_RANGES = {
    "threads": (1, MAX_THREADS),
    "cache_tokens": (2, math.inf),
    "step_tokens": (1, MAX_STEP_TOKENS),
    "max_context": (2, math.inf),
    "snapshot_memory": (0, math.inf),
    "encoder_cache_memory": (0, math.inf),
    "draft_tokens": (1, MAX_DRAFT_TOKENS),
    "tensor_parallel": (1, MAX_RANKS),
    "pipeline_parallel": (1, MAX_RANKS),
    "infill_window": (64, math.inf),
    "max_contexts": (1, math.inf),
    "context_memory": (0, math.inf),
}
_CHOICES = {
    "dtype": get_args(DType),
    "quantize": get_args(Quantization),
    "device": get_args(Device),
    "numerics": get_args(Numerics),
    "attention": get_args(Attention),
}
_LISTS = {"draft_layers": int, "image_hosts": str}


def read_settings(
    model: object, settings: Mapping[str, object]
) -> tuple[EngineConfig, RouterConfig]:
    given = {"model": model, **given_options(settings, Settings)}
    names, aliases = given.get("served_model_name"), []
    if isinstance(names, list | tuple) and names:
        given["served_model_name"], *aliases = names
    checked = {name: _checked(name, value) for name, value in given.items()}
    checked["model_aliases"] = tuple(_checked("served_model_name", alias) for alias in aliases)
    for name in ("draft_tokens", "draft_layers"):
        if name in checked and "draft" not in checked:
            raise ConfigError(f"{name} is set, but there is no drafter. Set draft too.")

    def fields_of(config: Any) -> dict[str, Any]:
        return {f.name: checked[f.name] for f in dataclasses.fields(config) if f.name in checked}

    return EngineConfig(**fields_of(EngineConfig)), RouterConfig(**fields_of(RouterConfig))


def _checked(name: str, value: Any) -> Any:
    if name in _RANGES:
        low, high = _RANGES[name]
        if type(value) is int and low <= value <= high:
            return value
        expected = f"an integer from {low} " + ("up" if high == math.inf else f"to {high}")
    elif name in _CHOICES:
        if value in _CHOICES[name]:
            return value
        expected = f"one of {', '.join(_CHOICES[name])}"
    elif name in _LISTS:
        if isinstance(value, list | tuple) and all(type(item) is _LISTS[name] for item in value):
            return tuple(value)
        expected = f"a list of {_LISTS[name].__name__}"
    elif name == "context_idle_timeout":
        if isinstance(value, int | float) and 1 <= value < math.inf:
            return value
        expected = "seconds from 1 up"
    elif name == "gpu_memory_fraction":
        if type(value) in (int, float) and 0 < value <= 1:
            return value
        expected = "a number above 0 and up to 1"
    else:
        if isinstance(value, str | os.PathLike) and os.fspath(value).strip():
            return os.fspath(value)
        expected = "a name or a path"
    raise ConfigError(f"{name} is {value!r}; expected {expected}.")
