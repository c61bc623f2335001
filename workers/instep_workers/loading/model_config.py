"""A model's settings as transformers reads them, in a process that does not import transformers."""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from instep_core.checkpoint.builds import BuildCache, has_transformers, run_builder
from instep_core.errors import ConfigError
from instep_workers.loading import config_build

_CACHE = BuildCache("configs", 16 * 2**20)


class Settings:
    """A copy of one of transformers' configuration objects: its attributes, as JSON has them."""

    def __init__(self, described: Mapping[str, Any]) -> None:
        self._refused: dict[str, str] = described["refused"]
        self._declared: list[str] = described["declared"]
        self._layers = [Settings(layer) for layer in described.get("layers", ())]
        vars(self).update(described["values"])
        vars(self).update({name: Settings(part) for name, part in described["parts"].items()})

    def __getattr__(self, name: str) -> Any:
        if reason := vars(self).get("_refused", {}).get(name):
            raise ValueError(reason)
        raise AttributeError(f"The configuration has no setting {name!r}")

    def declares(self, name: str) -> bool:
        """Whether the family has this setting. config.json may hold any others too."""
        return name in self._declared

    def get_text_config(self) -> "Settings":
        text = getattr(self, "text_config", None)
        return text if isinstance(text, Settings) else self

    @property
    def per_layer_config(self) -> "_PerLayer":
        return _PerLayer(self, self._layers)


class _PerLayer:
    """The settings of one layer, by its index, or of all the layers of one type."""

    def __init__(self, whole: Settings, layers: list[Settings]) -> None:
        self._whole, self._layers = whole, layers

    def __getitem__(self, key: int | str) -> Settings:
        kinds = enumerate(self._whole.layer_types)
        indices = [key] if isinstance(key, int) else [i for i, kind in kinds if kind == key]
        if not indices:
            raise ValueError(f"layer_types has no {key!r}")
        first, *others = (self._layers[i] if self._layers else self._whole for i in indices)
        if any(vars(other) != vars(first) for other in others):
            raise ValueError(f"per_layer_config differs among the layers of type {key!r}")
        return first


def complete(model: str, saved: Mapping[str, Any]) -> Settings:
    text = json.dumps(saved)
    built = json.loads(config_build.build(text) if has_transformers() else _built(model, text))
    if "error" in built:
        raise invalid_config(model, built["error"])
    return Settings(built["settings"])


@lru_cache(maxsize=8)  # A load asks several times, and the disk may keep nothing.
def _built(model: str, saved: str) -> bytes:
    script = config_build.__file__
    sources = json.dumps([version("transformers"), saved]).encode()
    key = hashlib.sha256(Path(script).read_bytes() + sources).hexdigest()
    if (built := _CACHE.read(key)) is None:
        built = run_builder(f"the configuration of {model}", script, stdin=saved.encode())
        if "error" not in json.loads(built):
            _CACHE.write(key, built)
    return built


def invalid_config(model: str, cause: str) -> ConfigError:
    return ConfigError(f"The configuration of {model} is not valid: {' '.join(cause.split())}")
