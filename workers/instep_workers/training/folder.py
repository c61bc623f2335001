"""The output folder: the head, and what a run needs to go on after it was stopped."""

import fcntl
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from instep_core.errors import ConfigError

_MARKER = "training.json"
_PARTIAL = ".instep-partial"
_WORK = "training"


class RunFolder:
    """A training run's output folder, whose files are replaced atomically."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def claim(self, identity: Mapping[str, str]) -> None:
        """Marks the folder as this run's. Each key says what differs if its value does."""
        if not (marker := self._path / _MARKER).exists():
            self.write(_MARKER, json.dumps(identity, indent=2).encode())
        saved = _read_marker(marker)
        if others := [name for name, value in identity.items() if saved.get(name) != value]:
            raise ConfigError(
                f"The run in {self._path} differs from this one in its {' and '.join(others)}. "
                "Repeat its command to resume it, or choose another --output."
            )
        (self._path / _WORK).mkdir(exist_ok=True)

    def write(self, name: str, content: bytes) -> None:
        with self._replacing(self._path / name) as file:
            file.write(content)

    def save(self, name: str, state: Mapping[str, Any]) -> None:
        with self._replacing(self._path / _WORK / f"{name}.pt") as file:
            torch.save(state, file)

    def load(self, name: str) -> dict[str, Any] | None:
        """Tensors are mapped, so they take memory only while the system has some to spare."""
        path = self._path / _WORK / f"{name}.pt"
        if not path.exists():
            return None
        try:
            return dict(torch.load(path, weights_only=True, mmap=True))
        except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            raise ConfigError(f"{path} is damaged. Delete it, and that work is redone.") from error

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[BinaryIO]:
        partial = self._path / _PARTIAL
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except (OSError, RuntimeError) as error:
            raise ConfigError(
                f"Cannot write {path}: {error}. Make room, then repeat the command to resume."
            ) from error
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def open_folder(path: Path) -> Iterator[RunFolder]:
    """A new or empty folder, or an earlier run's. No other run can use it meanwhile."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"Cannot use {path} as the output folder: {error.strerror}.") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is using {path}. Wait for it, or stop it.") from None
        names = {entry.name for entry in path.iterdir()} - {_PARTIAL}
        if names and "prompts" not in _read_marker(path / _MARKER):
            raise ConfigError(
                f"{path} holds {min(names)!r} and is not from train-drafter; expected a new or "
                "empty folder. Choose another --output."
            )
        yield RunFolder(path)
    finally:
        os.close(descriptor)


def _read_marker(path: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
