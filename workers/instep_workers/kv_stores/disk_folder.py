"""The disk tier's folder: the names of its files, who may read them, and its lock."""

import contextlib
import errno
import fcntl
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import cast

from instep_core.errors import ConfigError
from instep_workers.kv_stores.index import Entry

SCOPE_BYTES = 8
FULL = (errno.ENOSPC, errno.EDQUOT)

# Its number changes with the names of the files or the form of the journal.
_SUBFOLDER = "instep-blocks-1"
_NAME = re.compile(r"([0-9a-f]{64})-([0-9a-f]{16})(?:-([0-9a-f]{16}))?\.(block|part)")
_LOCK_POLL_SECONDS = 0.002


class DiskFolder:
    """A subfolder of `--kv-disk` that only this user can open. Nothing outside it is changed.

    A block's file is named by its key, scope and prefix hash, so a listing says all that is there.
    """

    def __init__(self, root: str) -> None:
        """Raises ConfigError if it cannot be written. A disk that is only full may empty again."""
        self.path = Path(root).expanduser().absolute() / _SUBFOLDER
        self.lock_file = self.path / "lock"
        self._owner = os.geteuid()
        try:
            self._make()
            with tempfile.TemporaryFile(dir=self.path) as probe:
                # A network file system may give this user's files another owner's number.
                self._owner = os.fstat(probe.fileno()).st_uid
            self._check()
        except OSError as error:
            if error.errno not in FULL:
                cause = "It is a file" if isinstance(error, FileExistsError) else error.strerror
                raise ConfigError(
                    f"Cannot keep pages in --kv-disk {root!r}: {cause}. "
                    "Choose a folder that this user can write."
                ) from None

    def file(self, key: bytes, entry: Entry) -> Path:
        parts = [key, entry.scope]
        if entry.prefix_hash is not None:
            parts.append(entry.prefix_hash.to_bytes(8, signed=True))
        suffix = "block" if entry.complete else "part"
        return self.path / f"{'-'.join(part.hex() for part in parts)}.{suffix}"

    def scan(self) -> Iterator[tuple[bytes, Entry]]:
        """The files that are named as blocks are, with a size of zero. Others are not ours."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as files:
            for file in files:
                if (name := _NAME.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                    key, scope, prefix = (bytes.fromhex(part or "") for part in name.groups()[:3])
                    prefix_hash = int.from_bytes(prefix, signed=True) if prefix else None
                    yield key, Entry(0, prefix_hash, scope, name[4] == "block")

    @contextlib.contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        """Keeps out every other worker and thread. A process that dies gives the lock up."""
        if not self.path.exists():
            self._make()
        self._check()
        deadline = time.monotonic() + timeout
        with open_private(self.lock_file, "a") as lock:
            while not try_lock(lock):
                if time.monotonic() > deadline:
                    raise TimeoutError(errno.ETIMEDOUT, "Another worker holds the folder's lock")
                time.sleep(_LOCK_POLL_SECONDS)
            yield

    def _make(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)

    def _check(self) -> None:
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != self._owner:
            raise PermissionError(errno.EACCES, f"{_SUBFOLDER} in it is a link, or another user's")
        if status.st_mode & 0o077:  # Kubernetes opens a volume's folders to the pod's group.
            self.path.chmod(0o700)


def open_private(path: Path, mode: str) -> FileIO:
    """Unbuffered. It follows no link, waits for no pipe, and creates a file for this user alone."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)

    return cast(FileIO, open(path, f"{mode}b", buffering=0, opener=opener))


def write_all(file: FileIO, data: memoryview) -> None:
    while data:
        data = data[os.write(file.fileno(), data) :]


def try_lock(file: FileIO) -> bool:
    """The lock lasts until the file is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
