"""Turns the name of a model into checked files on this machine. None of them is ever run."""

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instep_core import model_hub
from instep_core.errors import ConfigError
from instep_core.model_folder import (
    CONFIG,
    check_weight_file,
    list_files,
    missing_shard,
    read_json,
    read_optional_json,
    read_preprocessor_config,
    weight_names,
)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    name: str  # as the user gave it
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]  # empty if the model has none
    weight_files: tuple[Path, ...]
    preprocessor_config: dict[str, Any] = field(default_factory=dict)  # the image processor's


def resolve_model(
    model: str,
    revision: str | None = None,
    check: Callable[[dict[str, Any]], object] | None = None,
) -> ModelFiles:
    """Finds a folder, or a hub model, which is downloaded unless it is fully cached.

    `check` may refuse the contents of config.json by raising, before any weights are fetched.
    """

    def read_config(path: Path) -> dict[str, Any]:
        config = read_json(path)
        if check is not None:
            check(config)
        return config

    folder = (
        _local_folder(model, revision)
        or model_hub.cached_folder(model, revision)
        or model_hub.download(model, revision, read_config)
    )
    present = list_files(folder)
    if CONFIG not in present:
        raise ConfigError(
            f"The folder {folder} has no {CONFIG}. Name the folder that holds it and the weights."
        )
    config = read_config(folder / CONFIG)
    shards = weight_names(model, folder, present)
    for name in shards:
        if not (folder / name).is_file():
            raise missing_shard(model, name)
        check_weight_file(folder / name)
    return ModelFiles(
        name=model,
        folder=folder,
        config=config,
        generation_config=read_optional_json(folder / "generation_config.json"),
        weight_files=tuple(folder / name for name in shards),
        preprocessor_config=read_preprocessor_config(folder),
    )


def _local_folder(model: str, revision: str | None) -> Path | None:
    """The folder that `model` names, or None if it is to be looked up on the hub."""
    if not model.strip():
        raise ConfigError("The model's name is empty; expected a folder or a hub name.")
    try:
        path = Path(model).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"Cannot look for the model {model!r}: {error}.") from error
    if is_folder:
        if revision is not None:
            raise ConfigError(
                f"Model {model!r} is a folder, which has no revision {revision!r}. "
                "Leave the revision out, or name a hub model."
            )
        return path.absolute()
    if is_file:
        raise ConfigError(
            f"Model {model!r} is a file; expected a folder with {CONFIG} and safetensors weights."
        )
    if model_hub.is_hub_name(model):
        return None
    raise ConfigError(
        f"Model {model!r} is not a folder, nor a hub name such as 'owner/model'. "
        + _suggest_folder(path)
    )


def _suggest_folder(path: Path) -> str:
    _, siblings, _ = next(os.walk(path.parent), ("", list[str](), list[str]()))
    if close := difflib.get_close_matches(path.name, siblings, n=1):
        return f"Did you mean {str(path.parent / close[0])!r}?"
    return "Check the path."
