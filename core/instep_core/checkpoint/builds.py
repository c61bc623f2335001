"""What transformers works out from a model's files is built in a child process, and kept on disk.

So no process of a server imports it, which would cost a second and 70 MiB or more.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from instep_core.errors import ConfigError

_CHECKSUM_BYTES = 4


@dataclass(frozen=True, slots=True)
class BuildCache:
    """A folder of results, by key. Whatever goes wrong here is a miss, never an error."""

    name: str
    max_bytes: int

    def read(self, key: str) -> bytes | None:
        for folder in self._folders():
            try:
                stored = (folder / key).read_bytes()
            except OSError:
                continue
            value = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] == _checksum(key, value):
                with contextlib.suppress(OSError):
                    os.utime(folder / key)
                return value
        return None

    def write(self, key: str, value: bytes) -> None:
        """Several processes may write one key at once."""
        for folder in self._folders():
            partial = folder / f"{key}.{secrets.token_hex(8)}"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(_checksum(key, value) + value)
                partial.replace(folder / key)
            except OSError:
                with contextlib.suppress(OSError):
                    partial.unlink()
            else:
                with contextlib.suppress(OSError):
                    self._evict(folder)
                return

    def _folders(self) -> list[Path]:
        """Beside the models, or else in the user's cache, since their volume may be read-only."""
        own = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        return [Path(root, "instep", self.name) for root in (constants.HF_ASSETS_CACHE, own)]

    def _evict(self, folder: Path) -> None:
        """The least recently used go first."""
        entries = [(path.stat(), path) for path in folder.iterdir()]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > self.max_bytes:
                path.unlink(missing_ok=True)


def _checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def has_transformers() -> bool:
    """Whether this process has imported it and torch already, so that a child would save little."""
    return {"torch", "transformers"} <= sys.modules.keys()


def run_builder(what: str, script: str, *arguments: Path, stdin: bytes = b"") -> bytes:
    """Returns the script's output. `what` names the thing that it builds, for an error."""
    child = subprocess.run(
        [sys.executable, "-P", script, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        input=stdin,
        capture_output=True,
        check=False,
    )
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_words if child.returncode > 0 else "it may have run out of memory"
        raise ConfigError(
            f"The process that builds {what} ended with status {child.returncode}: "
            f"{cause.rstrip('.')}."
        )
    return child.stdout
