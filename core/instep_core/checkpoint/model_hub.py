"""Brings the files that serving needs from the Hugging Face hub into its local cache."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from instep_core.checkpoint.gguf import names
from instep_core.checkpoint.model_folder import (
    CONFIG,
    GENERATION_CONFIG,
    QUANTIZATION_FILES,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    WEIGHT_INDEX,
    WEIGHTS,
    list_files,
    missing_shard,
    named_weights,
    one_line,
    read_json,
    read_text,
    refuse_adapter,
    tokenizer_names,
    weight_names,
)
from instep_core.checkpoint.pooling import ENCODERS, MODULES, pooling_settings, pooling_weights
from instep_core.errors import ConfigError

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_SETTINGS = (
    GENERATION_CONFIG,
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    WEIGHT_INDEX,
    *QUANTIZATION_FILES,
)
_TEMPLATE_FOLDER = "additional_chat_templates"


class _HubError(ConfigError):
    """The hub could not be asked, or refused."""


def is_hub_name(name: str) -> bool:
    try:
        hub.try_to_load_from_cache(name, CONFIG)  # Checks the name, and reads only the disk.
    except errors.HFValidationError:
        return False
    return True


def model_folder(
    repo: str,
    revision: str | None,
    read_config: Callable[[Path], Mapping[str, Any]],
    *,
    weights: bool = True,
) -> Path:
    """Fetches what the cache lacks, and makes no network call if it is known to lack nothing.

    `read_config` sees config.json before anything else moves, and may refuse it.
    """
    cached = hub.try_to_load_from_cache(repo, CONFIG, revision=revision)
    if not isinstance(cached, str):
        return _download(repo, revision, read_config, weights)
    folder = Path(cached).parent
    config, listing = read_config(folder / CONFIG), _recorded_listing(folder)
    if listing is not None:
        refuse_adapter(repo, listing)
        if _has_all(repo, folder, config, listing, weights):
            return folder
    # Another program may have cached only the part that it needed.
    try:
        # The cached commit, so that weights which are here are not fetched again.
        return _download(repo, folder.name, read_config, weights)
    except _HubError as error:
        if listing is None and _seems_whole(repo, folder, config, weights):
            _log.warning("The hub cannot confirm that the cache has all of %s's files", repo)
            return folder
        if isinstance(error.__cause__, errors.RevisionNotFoundError):
            return _download(repo, revision, read_config, weights)
        if absent := _unaccounted_for(repo, folder, config):
            raise ConfigError(
                f"{error} The cache has no {' or '.join(absent)}; "
                f"if the model has none, name the folder {folder} instead."
            ) from error
        raise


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


def read_start(repo: str, revision: str | None, name: str, length: int) -> tuple[bytes, int]:
    """The first `length` bytes of a file, and its whole size. Nothing is cached."""

    def read() -> tuple[bytes, int]:
        url = hub.hf_hub_url(repo, name, revision=revision)
        size = hub.get_hf_file_metadata(url).size
        headers = build_hf_headers() | {"Range": f"bytes=0-{length - 1}"}
        start = bytearray()
        # Streamed, since a mirror may ignore the range.
        with hub.get_session().stream(
            "GET",
            url,
            headers=headers,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as reply:
            reply.raise_for_status()
            for chunk in reply.iter_bytes():
                start += chunk
                if len(start) >= length:
                    break
        return bytes(start[:length]), size or len(start)

    return _ask_hub(repo, revision, read)


def commit_of(cached: Path) -> str:
    """The commit that a file or folder in the cache belongs to."""
    repo = next(folder for folder in cached.parents if folder.name.startswith("models--"))
    return cached.relative_to(repo / "snapshots").parts[0]


def _download(
    repo: str, revision: str | None, read_config: Callable[[Path], Mapping[str, Any]], weights: bool
) -> Path:
    available = list_remote(repo, revision)
    choices = names.candidates(available, projector=False)
    if choices and available.isdisjoint({WEIGHTS, WEIGHT_INDEX}):
        raise names.not_one_choice(
            repo, "holds GGUF files, so the name needs a quantisation", choices
        )
    refuse_adapter(repo, available)
    if CONFIG not in available:
        raise ConfigError(
            f"Model {repo!r} has no {CONFIG}. Use a model saved in the transformers format."
        )
    folder = _fetch(repo, revision, CONFIG).parent
    commit = folder.name  # A branch may move while we download.
    # The configuration is judged with these, which may be all that names its quantisation.
    for name in sorted(available & QUANTIZATION_FILES.keys()):
        _fetch_missing(repo, commit, folder, name)
    named = named_weights(repo, read_config(folder / CONFIG))
    _record_listing(folder, available)
    for name in _small_files(available, named):
        _fetch_missing(repo, commit, folder, name)
    shards = weight_names(repo, folder, available, named)
    if missing := [name for name in shards if name not in available]:
        raise missing_shard(repo, missing[0])
    for name in [*shards, *pooling_weights(available)] if weights else ():
        _fetch_missing(repo, commit, folder, name)
    return folder


def _small_files(available: Collection[str], named_weights: str | None) -> list[str]:
    index = [named_weights] if named_weights and named_weights.endswith(".json") else []
    templates = sorted(
        name
        for name in available
        if name.rpartition("/")[0] == _TEMPLATE_FOLDER and name.endswith(".jinja")
    )
    settings = [name for name in (*_SETTINGS, *index) if name in available]
    return [*settings, *templates, *pooling_settings(available), *tokenizer_names(available)]


def _has_all(
    repo: str, folder: Path, config: Mapping[str, Any], available: Collection[str], weights: bool
) -> bool:
    named = named_weights(repo, config)
    if not all((folder / name).is_file() for name in _small_files(available, named)):
        return False
    if not weights:
        return True
    shards = [*weight_names(repo, folder, available, named), *pooling_weights(available)]
    return all((folder / name).is_file() for name in shards)


def _seems_whole(repo: str, folder: Path, config: Mapping[str, Any], weights: bool) -> bool:
    """For a cache that another program filled, when the hub cannot say what belongs in it."""
    present = list_files(folder)
    if present.isdisjoint(VOCABULARIES) or _unaccounted_for(repo, folder, config):
        return False
    if weights and present.isdisjoint({WEIGHTS, WEIGHT_INDEX, named_weights(repo, config)}):
        return False
    return _has_all(repo, folder, config, present, weights)


def _unaccounted_for(repo: str, folder: Path, config: Mapping[str, Any]) -> list[str]:
    """Files whose loss would change answers unnoticed, and that nobody has recorded as absent."""
    listing = _recorded_listing(folder)
    pools = config.get("model_type") in ENCODERS or (folder / MODULES).exists()
    return [
        name
        for name in (MODULES if pools else GENERATION_CONFIG, TOKENIZER_CONFIG)
        if listing is None and hub.try_to_load_from_cache(repo, name, revision=folder.name) is None
    ]


def _listing_path(folder: Path) -> Path:
    return folder.parents[1] / "instep" / f"{folder.name}.json"


def _recorded_listing(folder: Path) -> set[str] | None:
    """The names of all files in the folder's commit. A damaged record is no record."""
    try:
        return set(map(str, read_json(_listing_path(folder))["files"]))
    except (ConfigError, KeyError, TypeError):
        return None


def _record_listing(folder: Path, available: Collection[str]) -> None:
    path = _listing_path(folder)
    with contextlib.suppress(OSError):  # A cache may be read-only.
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"files": sorted(available)}))


def _fetch_missing(repo: str, commit: str, folder: Path, name: str) -> None:
    if not (folder / name).is_file():
        _fetch(repo, commit, name)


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
        raise _HubError(
            f"Model {repo!r} is gated. Ask for access on its hub page, "
            "then set HF_TOKEN or run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise _HubError(
            f"Model {repo!r} is neither a folder here nor a repository on the hub. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise _HubError(
            f"Model {repo!r} has no revision {revision or 'main'!r}. "
            "Name one of its branches, tags or commits."
        ) from error
    except Exception as error:  # The hub's transports share no base class.
        at = "" if revision is None else f" at revision {revision!r}"
        raise _HubError(
            f"Model {repo!r}{at} is not a folder, is not fully cached, and cannot be downloaded: "
            f"{one_line(error)}. Check the spelling, the network and the disk, then try again."
        ) from error
