"""Keeps built tokenizers on disk. Whatever goes wrong here is a miss, never an error."""

import contextlib
import os
import secrets
import zlib
from pathlib import Path

from huggingface_hub import constants

MAX_BYTES = 512 * 2**20

_CHECKSUM_BYTES = 4


def read(key: str) -> bytes | None:
    for folder in _folders():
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


def write(key: str, value: bytes) -> None:
    """Several processes may write one key at once."""
    for folder in _folders():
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
                _evict(folder)
            return


def _folders() -> list[Path]:
    """Beside the models, or else in the user's cache, since their volume may be read-only."""
    own = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return [Path(root, "instep", "tokenizers") for root in (constants.HF_ASSETS_CACHE, own)]


def _checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def _evict(folder: Path) -> None:
    """The least recently used go first."""
    entries = [(path.stat(), path) for path in folder.iterdir()]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
