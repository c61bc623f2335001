"""Finds a model's configuration and headers, without downloading its weights."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from instep_core.checkpoint import gguf_source, model_hub
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.header import MAX_HEADER_BYTES, read_header
from instep_core.checkpoint.model_files import Check, ModelFiles, local_path, resolve_model
from instep_core.checkpoint.model_folder import CONFIG
from instep_core.errors import ConfigError

# A header with a large vocabulary has 6 to 16 MB.
_FIRST_BYTES = 8 * 2**20


def needs_download(model: str, revision: str | None) -> bool:
    """Whether the weights are on the hub and not all cached. Makes no network call."""
    if local_path(model, revision) is not None:
        return False
    repo, colon, tag = model.partition(":")
    if colon:
        return gguf_source.cached_on_hub(repo, tag, revision) is None
    folder = model_hub.cached_snapshot(repo, revision)
    return folder is None or _with_weights(folder) is None


@contextmanager
def model_outline(
    model: str, revision: str | None, check: Check, mmproj: str | None = None
) -> Iterator[ModelFiles]:
    """Takes what `resolve_model` takes, and also a config.json alone.

    `weight_files` is empty unless they are all on this machine. No tensor's values may be read.
    """
    path = local_path(model, revision)
    repo, colon, tag = model.partition(":")
    with tempfile.TemporaryDirectory(prefix="instep-") as folder:
        fetch = partial(_fetch_headers, Path(folder))
        if mmproj and ":" in mmproj and local_path(mmproj, None) is None:
            its_repo, _, its_tag = mmproj.partition(":")
            # A revision means nothing in another repository.
            at = revision if its_repo.lower() == repo.lower() else None
            mmproj = str(gguf_source.on_hub(its_repo, its_tag, at, projector=True, fetch=fetch))
        if path is None and colon:
            model, revision = str(gguf_source.on_hub(repo, tag, revision, fetch=fetch)), None
        elif path is not None and path.name == CONFIG:
            model = str(path.parent)
        files = resolve_model(model, revision, check, mmproj, weights=False)
        yield files if files.gguf else _with_weights(files.folder) or files


def _with_weights(folder: Path) -> ModelFiles | None:
    with suppress(ConfigError):
        return resolve_model(str(folder))
    return None


def _fetch_headers(folder: Path, repo: str, revision: str | None, names: Sequence[str]) -> Path:
    """Makes sparse copies of GGUF files: each has its header, and holes for its tensors."""
    for name in names:
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise ConfigError(f"The repository {repo!r} lists a file outside itself: {name!r}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        header = _fetch_header(repo, revision, name, path)
        # The configuration divides by these, and no size depends on them.
        if divisors := header.tensors.get("rope_freqs.weight"):
            with path.open("r+b") as file:
                file.seek(divisors.offset)
                file.write(np.ones(min(divisors.size // 4, 4096), "<f4").tobytes())
    return folder


def _fetch_header(repo: str, revision: str | None, name: str, path: Path) -> GgufFile:
    """Only parsing a header tells its length, so more is fetched until it is whole."""
    length = _FIRST_BYTES
    while True:
        start, size = model_hub.read_start(repo, revision, name, length)
        with path.open("wb") as file:
            file.write(start)
            file.truncate(size)
        last_try = length >= min(size, MAX_HEADER_BYTES)
        try:
            header = read_header(path)
            ends_at = min((tensor.offset for tensor in header.tensors.values()), default=size)
            if last_try or ends_at <= length:
                return header
        except ConfigError as error:
            if last_try:
                raise ConfigError(str(error).replace(str(path), f"{name} of {repo}")) from None
        length *= 2
