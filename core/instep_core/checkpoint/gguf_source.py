"""Finds the GGUF file that a name means, on this machine or on the hub, and joins its splits."""

from collections.abc import Callable, Sequence
from pathlib import Path

from instep_core.checkpoint import model_hub
from instep_core.checkpoint.gguf import names
from instep_core.checkpoint.gguf.file import GgufFile, StoredTensor
from instep_core.checkpoint.gguf.fusion import split_qkv
from instep_core.checkpoint.gguf.header import MAGIC, read_header
from instep_core.checkpoint.model_folder import WEIGHT_INDEX, WEIGHTS, list_files
from instep_core.errors import ConfigError

Fetch = Callable[[str, str | None, Sequence[str]], Path]
"""Takes a repository, a revision and file names, and returns the folder that it put them in."""


def in_path(path: Path, *, projector: bool = False) -> Path | None:
    """The GGUF file that an existing path is or holds. A folder's safetensors come first."""
    if path.is_file():
        return path if projector or names.is_gguf(path.name) or _has_magic(path) else None
    present = list_files(path)
    if not projector and not present.isdisjoint({WEIGHTS, WEIGHT_INDEX}):
        return None
    return _only(path, _choices(present, projector))


def drafter_in_folder(folder: Path) -> Path | None:
    """The drafting head that a folder holds, perhaps beside its model. Safetensors come first."""
    present = list_files(folder)
    if not present.isdisjoint({WEIGHTS, WEIGHT_INDEX}):
        return None
    return _only(folder, names.preferred(names.drafters(present)))


def on_hub(
    repo: str,
    tag: str,
    revision: str | None,
    *,
    projector: bool = False,
    fetch: Fetch = model_hub.fetch_together,
) -> Path:
    """Downloads the one quantisation or file that `tag` names, unless all of it is cached."""
    if cached := cached_on_hub(repo, tag, revision, projector=projector):
        return cached
    available = model_hub.list_remote(repo, revision)
    choices = _choices(available, projector)
    found = _tagged(available, tag, projector) or names.matching(choices, tag)
    kind = "projector" if projector else "GGUF model"
    return _fetch(repo, revision, _one(repo, f"{kind} {tag!r}", found, choices), available, fetch)


def cached_on_hub(
    repo: str, tag: str, revision: str | None, *, projector: bool = False
) -> Path | None:
    return _cached(repo, revision, lambda files: _tagged(files, tag, projector))


def drafter_on_hub(repo: str, tag: str, revision: str | None, *, required: bool) -> Path | None:
    """The drafting head of the quantisation `tag`. None if there is none, and none is required."""
    if cached := _cached(repo, revision, lambda files: names.matching(names.drafters(files), tag)):
        return cached
    try:
        available = model_hub.list_remote(repo, revision)
    except ConfigError:
        if required:
            raise
        return None  # A draft model that is cached still starts without the network.
    choices = names.drafters(available)
    found = names.matching(choices, tag)
    if not found and not (required and choices):
        return None
    return _fetch(repo, revision, _one(repo, f"drafter {tag!r}", found, choices), available)


def read_gguf(path: Path) -> GgufFile:
    """The whole model, from any member of a split set."""
    # Links are not followed: in the hub's cache they lead to files without these names.
    paths = [path.with_name(name) for name in names.members(path.name)]
    for number, member in enumerate(paths, 1):
        if not member.is_file():
            raise ConfigError(
                f"The split {member} is missing, number {number} of {len(paths)}. "
                "Fetch it into that folder."
            )
    first = read_header(paths[0])
    tensors: dict[str, StoredTensor] = {}
    for number, member in enumerate(paths):
        split = read_header(member) if number else first
        claimed = split.get("split.no", int, 0) + 1, split.get("split.count", int, 1) or 1
        if claimed != (number + 1, len(paths)):
            raise ConfigError(
                f"{member} holds split {claimed[0]} of {claimed[1]}, which its name does not say. "
                "Keep all splits in one folder, under their published names."
            )
        tensors |= split.tensors
    expected = first.get("split.tensors.count", int, len(tensors))
    if len(tensors) != expected:
        raise first.invalid(f"its splits hold {len(tensors)} tensors, not {expected}")
    return split_qkv(GgufFile(first.path, first.metadata, tensors))


def _tagged(files: set[str], tag: str, projector: bool) -> list[str]:
    if names.is_gguf(tag):
        return names.named(files, tag)
    return names.matching(names.candidates(files, projector=projector), tag)


def _choices(files: set[str], projector: bool) -> list[str]:
    """Where there is no model, files that are named like heads are left to their headers."""
    found = names.candidates(files, projector=projector)
    return found if found or projector else names.heads(files)


def _only(folder: Path, found: list[str]) -> Path | None:
    if len(found) > 1:
        raise ConfigError(
            f"The folder {folder} holds several GGUF files: {', '.join(found)}. Name one of them."
        )
    return folder / found[0] if found else None


def _one(repo: str, wanted: str, found: list[str], choices: list[str]) -> str:
    if not found:
        raise names.not_one_choice(repo, f"has no {wanted}", choices)
    if len(found) > 1:
        raise names.not_one_choice(repo, f"has more than one {wanted}", found)
    return found[0]


def _cached(repo: str, revision: str | None, find: Callable[[set[str]], list[str]]) -> Path | None:
    if (folder := model_hub.cached_snapshot(repo, revision)) is None:
        return None
    cached = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    found = find(cached)
    whole = len(found) == 1 and cached.issuperset(names.members(found[0]))
    return folder / found[0] if whole else None


def _fetch(
    repo: str,
    revision: str | None,
    name: str,
    available: set[str],
    fetch: Fetch = model_hub.fetch_together,
) -> Path:
    wanted = names.members(name)
    if missing := [member for member in wanted if member not in available]:
        raise ConfigError(
            f"The repository {repo!r} lacks the split {missing[0]}. Choose another quantisation."
        )
    return fetch(repo, revision, wanted) / name


def _has_magic(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
