"""Recognises what `--draft` names, and brings its files to this machine."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from instep_core.checkpoint import model_hub
from instep_core.checkpoint.gguf.config import (
    PREDICTOR_TYPES,
    assistant_config,
    eagle3_config,
    predictor_config,
)
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.names import is_gguf
from instep_core.checkpoint.gguf_source import drafter_in_folder, drafter_on_hub, read_gguf
from instep_core.checkpoint.model_files import (
    Check,
    ModelFiles,
    find_gguf,
    local_path,
    resolve_model,
)
from instep_core.checkpoint.model_folder import (
    CONFIG,
    WEIGHT_INDEX,
    WEIGHTS,
    check_weight_file,
    list_files,
    missing_shard,
    read_json,
    weight_names,
)
from instep_core.errors import ConfigError

PICKLED_WEIGHTS = "pytorch_model.bin"
"""All that the original Eagle3 heads ship."""

_GGUF_HEADS = {"eagle3": eagle3_config, "gemma4-assistant": assistant_config}

DraftKind = Literal["ngram", "mtp", "model", "eagle3", "assistant"]
_HEAD_TYPES: dict[str, DraftKind] = {
    "gemma4_assistant": "assistant",
    **dict.fromkeys(PREDICTOR_TYPES.values(), "mtp"),
}


@dataclass(frozen=True, slots=True)
class DraftFiles:
    """A drafter's kind and its checkpoint."""

    kind: DraftKind
    files: ModelFiles | None = None
    """None for `ngram`, and for an MTP layer inside the model's files. A head has no tokenizer."""

    @property
    def location(self) -> str:
        """A name that another process resolves without the hub."""
        return self.files.location if self.files else self.kind


def resolve_draft(
    source: str,
    check: Check | None = None,
    revision: str | None = None,
    *,
    target: ModelFiles | None = None,
) -> DraftFiles:
    """Takes `ngram`, `mtp`, or any name that `resolve_model` takes. `check` is for draft models.

    Where GGUF files of a model and of its head lie together, the head is meant, unless it is for
    a model of another width than `target`.
    """
    if source == "ngram":
        return DraftFiles("ngram")
    if source == "mtp":
        return DraftFiles("mtp")
    files = _head_files(source, revision, target) or resolve_model(source, revision, check)
    return DraftFiles(_kind_of(source, files.config), files)


def _kind_of(source: str, config: Mapping[str, Any]) -> DraftKind:
    if (method := config.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ConfigError(
            f"The drafter {source} is a speculator of type {method!r}; expected 'eagle3'."
        )
    if "speculators_model_type" in config or "draft_vocab_size" in config:
        return "eagle3"
    return _HEAD_TYPES.get(str(config.get("model_type")), "model")


def _head_files(source: str, revision: str | None, target: ModelFiles | None) -> ModelFiles | None:
    """None for anything but a head."""
    path = local_path(source, revision)
    if (companion := _companion(source, path, revision, target)) is not None:
        head = _gguf_head(source, read_gguf(companion))
        if head is not None and (target is None or _fits(head.config, target.config)):
            return head
    if (found := find_gguf(source, path, revision)) is not None:
        return _gguf_head(source, read_gguf(found))
    folder = path or _cached(source, revision) or _download(source, revision)
    if folder is None or not (folder / CONFIG).is_file():
        return None
    config = read_json(folder / CONFIG)
    if _kind_of(source, config) == "model":
        return None
    names = _weight_names(source, folder, list_files(folder))
    for name in names:
        if not (folder / name).is_file():
            raise missing_shard(source, name)
        if name != PICKLED_WEIGHTS:
            check_weight_file(folder / name)
    return ModelFiles(source, folder, config, {}, tuple(folder / name for name in names))


def _companion(
    source: str, path: Path | None, revision: str | None, target: ModelFiles | None
) -> Path | None:
    """The file that is named like a head, in a folder or under a repository's tag."""
    if path is not None:
        return drafter_in_folder(path) if path.is_dir() else None
    repo, _, tag = source.partition(":")
    if not tag or is_gguf(tag):
        return None
    # The model would otherwise become its own drafter, which only slows it.
    required = target is not None and source.lower() == target.name.lower()
    return drafter_on_hub(repo, tag, revision, required=required)


def _gguf_head(source: str, gguf: GgufFile) -> ModelFiles | None:
    if gguf.architecture in _GGUF_HEADS:
        config = _GGUF_HEADS[gguf.architecture](gguf)
    elif gguf.is_predictor and gguf.architecture in PREDICTOR_TYPES:
        config = predictor_config(gguf)
    elif gguf.is_predictor or gguf.architecture == "dflash":
        raise ConfigError(
            f"{gguf.path} is a drafter of the architecture {gguf.architecture!r}, which is not "
            "supported; expected Eagle3, a Gemma 4 assistant, or the MTP layer of one of "
            f"{', '.join(PREDICTOR_TYPES)}."
        )
    else:
        return None
    return ModelFiles(source, gguf.path.parent, config, {}, (), gguf=gguf)


def _fits(head: Mapping[str, Any], target: Mapping[str, Any]) -> bool:
    keys = "target_hidden_size", "backbone_hidden_size", "hidden_size"
    width = next(head[key] for key in keys if key in head)
    return (target.get("text_config") or target).get("hidden_size") in (width, None)


def _weight_names(source: str, folder: Path, available: Collection[str]) -> list[str]:
    if PICKLED_WEIGHTS in available and {WEIGHTS, WEIGHT_INDEX}.isdisjoint(available):
        return [PICKLED_WEIGHTS]
    return weight_names(source, folder, available)


def _cached(repo: str, revision: str | None) -> Path | None:
    folder = model_hub.cached_snapshot(repo, revision)
    present = list_files(folder) if folder else set()
    if folder is None or CONFIG not in present:
        return None
    if present.isdisjoint({WEIGHTS, WEIGHT_INDEX, PICKLED_WEIGHTS}):
        return None
    names = _weight_names(repo, folder, present)
    return folder if all((folder / name).is_file() for name in names) else None


def _download(repo: str, revision: str | None) -> Path | None:
    """Of a whole model, it fetches only the configuration."""
    available = model_hub.list_remote(repo, revision)
    if CONFIG not in available:
        return None
    folder = model_hub.fetch_together(repo, revision, [CONFIG])
    if _kind_of(repo, read_json(folder / CONFIG)) != "model":
        if WEIGHT_INDEX in available:
            model_hub.fetch_together(repo, folder.name, [WEIGHT_INDEX])
        model_hub.fetch_together(repo, folder.name, _weight_names(repo, folder, available))
    return folder
