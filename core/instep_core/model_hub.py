"""Brings the files that serving needs from the Hugging Face hub into its local cache."""

import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors

from instep_core.errors import ConfigError
from instep_core.gguf import names
from instep_core.model_folder import (
    CONFIG,
    WEIGHT_INDEX,
    WEIGHTS,
    list_files,
    missing_shard,
    one_line,
    read_text,
    weight_names,
)

_T = TypeVar("_T")

_SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    WEIGHT_INDEX,
)
_OLDER_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt")


def is_hub_name(name: str) -> bool:
    try:
        hub.try_to_load_from_cache(name, CONFIG)  # Checks the name, and reads only the disk.
    except errors.HFValidationError:
        return False
    return True


def cached_folder(repo: str, revision: str | None, *, weights: bool = True) -> Path | None:
    """The model's folder if all of it is here. Makes no network call."""
    config = hub.try_to_load_from_cache(repo, CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    present = list_files(folder)
    # Another program may have cached the weights without the tokenizer.
    if present.isdisjoint({"tokenizer.json", *_OLDER_VOCABULARIES}):
        return None
    if not weights:
        return folder
    if present.isdisjoint({WEIGHTS, WEIGHT_INDEX}):
        return None
    shards = weight_names(repo, folder, present)
    return folder if all((folder / name).is_file() for name in shards) else None


def cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """The folder of whatever is cached for a revision. Makes no network call."""
    cache = Path(constants.HF_HUB_CACHE) / "--".join(["models", *repo.split("/")])
    revision = revision or "main"
    reference = cache / "refs" / revision
    commit = read_text(reference).strip() if reference.is_file() else revision
    folder = cache / "snapshots" / commit
    return folder if commit.isalnum() and folder.is_dir() else None


def list_remote(repo: str, revision: str | None) -> set[str]:
    return set(_ask_hub(repo, revision, lambda: hub.list_repo_files(repo, revision=revision)))


def fetch_together(repo: str, revision: str | None, files: Sequence[str]) -> Path:
    """Fetches files of one commit, and returns its folder."""
    folder = _fetch(repo, revision, files[0]).parents[files[0].count("/")]
    for name in files[1:]:
        _fetch(repo, folder.name, name)
    return folder


def commit_of(cached: Path) -> str:
    """The commit that a file or folder in the cache belongs to."""
    repo = next(folder for folder in cached.parents if folder.name.startswith("models--"))
    return cached.relative_to(repo / "snapshots").parts[0]


def download(
    repo: str, revision: str | None, check_config: Callable[[Path], object], *, weights: bool = True
) -> Path:
    """Fetches what the cache lacks. `check_config` sees config.json before anything else moves."""
    available = list_remote(repo, revision)
    choices = names.candidates(available, projector=False)
    if choices and available.isdisjoint({WEIGHTS, WEIGHT_INDEX}):
        raise names.not_one_choice(
            repo, "holds GGUF files, so the name needs a quantisation", choices
        )
    if CONFIG not in available:
        raise ConfigError(
            f"Model {repo!r} has no {CONFIG}. Use a model saved in the transformers format."
        )
    config = _fetch(repo, revision, CONFIG)
    check_config(config)
    folder = config.parent
    commit = folder.name  # A branch may move while we download.
    for name in _small_files(available):
        _fetch(repo, commit, name)
    shards = weight_names(repo, folder, available)
    if missing := [name for name in shards if name not in available]:
        raise missing_shard(repo, missing[0])
    # Weights come last, so a folder that has them all has everything.
    for name in shards if weights else ():
        _fetch(repo, commit, name)
    return folder


def _small_files(available: Collection[str]) -> list[str]:
    vocabulary = ("tokenizer.json",) if "tokenizer.json" in available else _OLDER_VOCABULARIES
    return [name for name in (*_SETTINGS, *vocabulary) if name in available]


def _fetch(repo: str, revision: str | None, name: str) -> Path:
    if name.lower().endswith((".safetensors", ".gguf", ".bin")):
        # The hub's client draws its bars only on a terminal, and a log would show nothing.
        print(f"Fetching {name!r} of {repo}", file=sys.stderr, flush=True)
    return Path(
        _ask_hub(repo, revision, lambda: hub.hf_hub_download(repo, name, revision=revision))
    )


def _ask_hub(repo: str, revision: str | None, call: Callable[[], _T]) -> _T:
    try:
        return call()
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"Model {repo!r} is gated. Ask for access on its hub page, "
            "then set HF_TOKEN or run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ConfigError(
            f"Model {repo!r} is neither a folder here nor a repository on the hub. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ConfigError(
            f"Model {repo!r} has no revision {revision or 'main'!r}. "
            "Name one of its branches, tags or commits."
        ) from error
    except Exception as error:  # The hub's transports share no base class.
        at = "" if revision is None else f" at revision {revision!r}"
        raise ConfigError(
            f"Model {repo!r}{at} is not a folder, is not fully cached, and cannot be downloaded: "
            f"{one_line(error)}. Check the spelling, the network and the disk, then try again."
        ) from error
