"""Finds the GGUF file that a name means, on this machine or on the hub, and joins its splits."""

from pathlib import Path

from instep_core import model_hub
from instep_core.errors import ConfigError
from instep_core.gguf import names
from instep_core.gguf.file import GgufFile, StoredTensor
from instep_core.gguf.header import MAGIC, read_header
from instep_core.model_folder import WEIGHT_INDEX, WEIGHTS, list_files


def in_path(path: Path, *, projector: bool = False) -> Path | None:
    """The GGUF file that an existing path is or holds. A folder's safetensors come first."""
    if path.is_file():
        return path if projector or names.is_gguf(path.name) or _has_magic(path) else None
    present = list_files(path)
    if not projector and not present.isdisjoint({WEIGHTS, WEIGHT_INDEX}):
        return None
    found = names.candidates(present, projector=projector)
    if len(found) > 1:
        raise ConfigError(
            f"The folder {path} holds several GGUF files: {', '.join(found)}. Name one of them."
        )
    return path / found[0] if found else None


def on_hub(repo: str, tag: str, revision: str | None, *, projector: bool = False) -> Path:
    """Downloads the one quantisation, unless all of it is cached."""
    if (folder := model_hub.cached_snapshot(repo, revision)) is not None:
        cached = {
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
        }
        found = names.matching(names.candidates(cached, projector=projector), tag)
        if len(found) == 1 and cached.issuperset(names.members(found[0])):
            return folder / found[0]

    available = model_hub.list_remote(repo, revision)
    choices = names.candidates(available, projector=projector)
    found = names.matching(choices, tag)
    kind = "projector" if projector else "GGUF model"
    if not found:
        raise names.not_one_choice(repo, f"has no {kind} {tag!r}", choices)
    if len(found) > 1:
        raise names.not_one_choice(repo, f"has more than one {kind} {tag!r}", found)
    wanted = names.members(found[0])
    if missing := [name for name in wanted if name not in available]:
        raise ConfigError(
            f"The repository {repo!r} lacks the split {missing[0]}. Choose another quantisation."
        )
    return model_hub.fetch_together(repo, revision, wanted) / found[0]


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
    return GgufFile(first.path, first.metadata, tensors)


def _has_magic(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
