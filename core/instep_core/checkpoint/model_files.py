"""Turns the name of a model into checked files on this machine. None of them is ever run."""

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instep_core.checkpoint import gguf_source, model_hub
from instep_core.checkpoint.gguf.config import generation_config, model_config
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.names import is_gguf
from instep_core.checkpoint.gguf.projector import with_projector
from instep_core.checkpoint.gguf.vocabulary import check_vocabulary, end_token_ids
from instep_core.checkpoint.model_folder import (
    CONFIG,
    check_weight_file,
    list_files,
    missing_shard,
    named_weights,
    read_generation_config,
    read_json,
    read_preprocessor_config,
    refuse_adapter,
    weight_names,
    with_quantization,
)
from instep_core.checkpoint.pooling import PoolingModel, read_pooling
from instep_core.errors import ConfigError

Check = Callable[[dict[str, Any]], object]


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """A checkpoint on this machine: its configuration, and the paths of its weights."""

    name: str  # as the user gave it
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]  # config.json's settings, if the model has none
    weight_files: tuple[Path, ...]  # safetensors
    preprocessor_config: dict[str, Any] = field(default_factory=dict)  # the image processor's
    gguf: GgufFile | None = None  # if set, nothing else in the folder is read
    projector: GgufFile | None = None
    pooling: PoolingModel | None = None  # set for an embedder or a reranker

    @property
    def location(self) -> str:
        """A name for these very files, which another process resolves without the hub."""
        return str(self.gguf.path if self.gguf else self.folder.absolute())

    @property
    def mmproj(self) -> str | None:
        """The same for the projector."""
        return str(self.projector.path) if self.projector else None


def resolve_model(
    model: str,
    revision: str | None = None,
    check: Check | None = None,
    mmproj: str | None = None,
    *,
    weights: bool = True,
) -> ModelFiles:
    """Finds a folder, a GGUF file or a hub model, which is downloaded unless it is fully cached.

    `check` may refuse the configuration by raising, before any safetensors are fetched.
    `mmproj` names the vision projector of a GGUF model, in the same ways.
    Without `weights`, as for a router, safetensors are neither fetched nor checked.
    """
    check = check or (lambda config: None)
    path = local_path(model, revision)
    if (gguf := find_gguf(model, path, revision)) is not None:
        files = _gguf_files(model, revision, gguf, mmproj)
        check(files.config)
        return files
    if mmproj is not None:
        raise ConfigError(
            f"--mmproj is for GGUF models, and {model!r} is not one. Leave it out: "
            "safetensors weights include their image encoder."
        )
    if path is not None and path.is_file():
        raise ConfigError(
            f"Model {model!r} is a file, but not a GGUF file; expected one of those, "
            f"or a folder with {CONFIG} and safetensors weights."
        )
    return _safetensors_files(model, path, revision, check, weights)


def _safetensors_files(
    model: str, folder: Path | None, revision: str | None, check: Check, weights: bool
) -> ModelFiles:
    def read_config(path: Path) -> dict[str, Any]:
        config = with_quantization(path.parent, read_json(path))
        if "configuration_files" in config:
            raise ConfigError(
                f"{CONFIG} of {model!r} sets configuration_files, which is not supported. "
                f"Save the one that you want as {CONFIG}."
            )
        check(config)
        return config

    folder = folder or model_hub.model_folder(model, revision, read_config, weights=weights)
    present = list_files(folder)
    refuse_adapter(model, present)
    if CONFIG not in present:
        raise ConfigError(
            f"The folder {folder} has no {CONFIG}. "
            "Name the folder that holds it and the weights, or a GGUF model."
        )
    config = read_config(folder / CONFIG)
    shards = weight_names(model, folder, present, named_weights(model, config)) if weights else []
    for name in shards:
        if not (folder / name).is_file():
            raise missing_shard(model, name)
        check_weight_file(folder / name)
    return ModelFiles(
        name=model,
        folder=folder,
        config=config,
        generation_config=read_generation_config(folder, config),
        weight_files=tuple(folder / name for name in shards),
        preprocessor_config=read_preprocessor_config(folder),
        pooling=read_pooling(folder, config, weights=weights),
    )


def _gguf_files(model: str, revision: str | None, path: Path, mmproj: str | None) -> ModelFiles:
    gguf = gguf_source.read_gguf(path)
    config = model_config(gguf)
    check_vocabulary(gguf)
    projector, preprocessor = None, dict[str, Any]()
    if mmproj is not None:
        # A revision means nothing in another repository.
        beside = mmproj.partition(":")[0].lower() == model.partition(":")[0].lower()
        found = find_gguf(
            mmproj, local_path(mmproj, None), revision if beside else None, projector=True
        )
        if found is None:
            raise ConfigError(
                f"--mmproj {mmproj!r} names no projector; "
                "expected a GGUF file, or a hub name and a type, as in 'owner/model:F16'."
            )
        projector = gguf_source.read_gguf(found)
        config, preprocessor = with_projector(config, gguf, projector)
    return ModelFiles(
        name=model,
        folder=gguf.path.parent,
        config=config,
        generation_config=generation_config(gguf) | {"eos_token_id": end_token_ids(gguf)},
        weight_files=(),
        preprocessor_config=preprocessor,
        gguf=gguf,
        projector=projector,
    )


def find_gguf(
    name: str, path: Path | None, revision: str | None, *, projector: bool = False
) -> Path | None:
    if path is not None:
        return gguf_source.in_path(path, projector=projector)
    repo, colon, tag = name.partition(":")
    return gguf_source.on_hub(repo, tag, revision, projector=projector) if colon else None


def local_path(model: str, revision: str | None) -> Path | None:
    """The file or folder that `model` names, or None if it is to be looked up on the hub."""
    if not model.strip():
        raise ConfigError("The model's name is empty; expected a folder, a file or a hub name.")
    try:
        path = Path(model).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"Cannot look for the model {model!r}: {error}.") from error
    if is_folder or is_file:
        if revision is not None:
            raise ConfigError(
                f"Model {model!r} is a {'folder' if is_folder else 'file'}, which has no revision "
                f"{revision!r}. Leave the revision out, or name a hub model."
            )
        return path.absolute()
    repo = model.partition(":")[0]
    # "models/a.gguf" would pass for a hub name, and some repositories do end in ".GGUF".
    if repo == model and is_gguf(model):
        raise ConfigError(f"There is no file {model!r}. {_suggest(path)}")
    if model_hub.is_hub_name(repo):
        return None
    raise ConfigError(
        f"Model {model!r} is not a folder, nor a hub name such as 'owner/model'. {_suggest(path)}"
    )


def _suggest(path: Path) -> str:
    _, folders, files = next(os.walk(path.parent), ("", list[str](), list[str]()))
    if close := difflib.get_close_matches(path.name, [*folders, *filter(is_gguf, files)], n=1):
        return f"Did you mean {str(path.parent / close[0])!r}?"
    return "Check the path."
