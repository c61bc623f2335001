"""Turns the name of a LoRA adapter into a checked snapshot of its content."""

from collections.abc import Collection
from pathlib import Path

from instep_core.checkpoint import model_hub
from instep_core.checkpoint.adapters import peft
from instep_core.checkpoint.adapters.base import differences
from instep_core.checkpoint.adapters.base_name import check_base_name
from instep_core.checkpoint.adapters.gguf import read_gguf_adapter
from instep_core.checkpoint.adapters.snapshot import Adapter, pack
from instep_core.checkpoint.adapters.snapshot import AdapterSnapshot as AdapterSnapshot
from instep_core.checkpoint.model_files import ModelFiles, find_gguf, local_path
from instep_core.checkpoint.model_folder import list_files, one_line, read_json
from instep_core.errors import ConfigError, quote


def read_adapter(
    source: str, model: ModelFiles, served_names: Collection[str] = ()
) -> AdapterSnapshot:
    """Takes a PEFT folder, a GGUF file, `owner/name` or `owner/name:TYPE` for a GGUF on the hub.

    A hub name may end in `@REVISION`. It blocks, and raises ConfigError.
    """
    try:
        adapter, base = _read_unchanged(_locate(source))
        if not adapter.modules:
            raise ConfigError("It holds no LoRA matrix. Save it again.")
        if difference := next(differences(adapter, model), None):
            trained = f", {quote(base, 200)}" if base else ""
            raise ConfigError(f"It is for another base model{trained}: {difference}.")
        check_base_name(base, model, served_names)
        return pack(adapter)
    except ConfigError as error:
        raise ConfigError(f"The adapter {quote(source, 300)} is refused. {error}") from error


def _locate(source: str) -> Path:
    """The folder that PEFT saved, or the GGUF file."""
    name, at, revision = source.rpartition("@")
    if not at or not model_hub.is_hub_name(name.partition(":")[0]) or _exists(source):
        name, revision = source, ""
    path = local_path(name, revision or None)
    if path is None and ":" not in name:
        path = _from_hub(name, revision or None)
    if path is not None and path.is_dir() and peft.CONFIG in (present := list_files(path)):
        _require_weights(present)
        return path
    if (gguf := find_gguf(name, path, revision or None)) is None:
        raise ConfigError(f"Expected a folder with {peft.CONFIG}, or a GGUF file.")
    return gguf


def _exists(source: str) -> bool:
    try:
        return Path(source).exists()
    except OSError:
        return False


def _from_hub(repo: str, revision: str | None) -> Path:
    """As for a model, what is cached is used without a look at the hub."""
    folder = model_hub.cached_snapshot(repo, revision)
    if folder and {peft.CONFIG, peft.WEIGHTS} <= list_files(folder):
        return folder
    available = model_hub.list_remote(repo, revision)
    if peft.CONFIG not in available:
        raise ConfigError(
            f"The repository has no {peft.CONFIG}. For a GGUF adapter, add its type or file name, "
            f"as in '{repo}:F16'."
        )
    _require_weights(available)
    folder = model_hub.fetch_together(repo, revision, [peft.CONFIG])
    peft.refuse_variants(read_json(folder / peft.CONFIG))
    return model_hub.fetch_together(repo, folder.name, [peft.WEIGHTS])


def _require_weights(present: set[str]) -> None:
    if peft.WEIGHTS in present:
        return
    if peft.PICKLED_WEIGHTS in present:
        raise ConfigError(
            f"It has only pickled weights ({peft.PICKLED_WEIGHTS}), which can run code when "
            "loaded. Save it as safetensors."
        )
    raise ConfigError(f"It has no {peft.WEIGHTS}. Save or fetch it again.")


def _read_unchanged(path: Path) -> tuple[Adapter, str]:
    """With the name of its base, if it says. A training loop may be saving over these files."""
    files = [path / peft.CONFIG, path / peft.WEIGHTS] if path.is_dir() else [path]

    def versions() -> list[tuple[int, ...]]:
        return [(x.st_ino, x.st_size, x.st_mtime_ns) for x in map(Path.stat, files)]

    try:
        before = versions()
        if path.is_dir():
            config = read_json(path / peft.CONFIG)
            read = peft.read_peft(path, config), str(config.get("base_model_name_or_path") or "")
        else:
            read = read_gguf_adapter(path)
        if versions() == before:
            return read
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {one_line(error)}.") from error
    raise ConfigError("Its files changed while they were read. Load it once it has been saved.")
