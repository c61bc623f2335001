"""The tier on disk."""

import contextlib
import errno
import hashlib
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from io import FileIO

from instep_core.kv_messages import Tier
from instep_core.peers import BlockData
from instep_workers.kv_stores.direct_io import read_block, write_block
from instep_workers.kv_stores.disk_folder import (
    FULL,
    SCOPE_BYTES,
    DiskFolder,
    open_private,
    try_lock,
)
from instep_workers.kv_stores.disk_journal import Journal
from instep_workers.kv_stores.disk_resets import ResetMark
from instep_workers.kv_stores.index import BlockIndex, Entry

_log = logging.getLogger(__name__)

_FILE_SYSTEM_BLOCK = 4096
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 5.0
_MAX_UNRECORDED_TOUCHES = 2**16


class DiskStore:
    """A `BlockStore` with a file for each block, in a folder that workers of any model may share.

    A writer takes the folder's lock twice: to evict and reserve room, and to rename its finished
    file. So the bound holds across workers while they write side by side. Nothing is synced to the
    disk, since a block that a power cut damages fails its checksum.
    """

    tier: Tier = "disk"

    def __init__(self, root: str, capacity_bytes: int, scope: str, lock_timeout: float = 5) -> None:
        self.capacity_bytes = capacity_bytes
        self._scope = hashlib.sha256(scope.encode()).digest()[:SCOPE_BYTES]
        self._lock_timeout = lock_timeout
        self._folder = DiskFolder(root)
        self._index = BlockIndex(capacity_bytes, self._scope, _FILE_SYSTEM_BLOCK)
        self._journal = Journal(self._folder.path, self._index)
        self._touched: deque[bytes] = deque(maxlen=_MAX_UNRECORDED_TOUCHES)
        self._reconciled = False
        self._failing = False
        self._closed = threading.Event()
        self.sync()
        self._resets = ResetMark(self._folder.lock_file)
        self._thread = threading.Thread(target=self._follow, name="instep-kv-disk", daemon=True)
        self._thread.start()

    @property
    def used_bytes(self) -> int:
        """The size of the blocks of all the workers that share the folder."""
        return self._index.used_bytes

    def has(self, key: bytes) -> bool:
        return self._index.has(key)

    def touch(self, keys: Sequence[bytes]) -> None:
        self._touched.extend(keys)

    def take_changes(self) -> dict[int, bool]:
        return self._index.take_changes()

    def load(self, key: bytes) -> BlockData | None:
        if (entry := self._index.get(key)) is None or not entry.complete:
            return None
        try:
            with open_private(self._folder.file(key, entry), "r") as file:
                return read_block(file, entry.size)
        except OSError as error:
            self.discard(key)
            if isinstance(error, FileNotFoundError):
                return None
            raise

    def save(
        self, key: bytes, data: BlockData, prefix_hash: int | None, since: float = math.inf
    ) -> None:
        if not self._index.could_hold(data.nbytes):
            return
        entry = Entry(data.nbytes, prefix_hash, self._scope, complete=False)
        try:
            self._write(key, entry, data, since)
        except OSError as error:
            if error.errno not in FULL:
                raise
            # The disk has less room than the bound allows, so the oldest blocks make way for it.
            self._shed(2 * data.nbytes)
            self._write(key, entry, data, since)

    def discard(self, key: bytes) -> None:
        with contextlib.suppress(OSError), self._locked():
            self._delete(key)
        self._index.remove(key)

    def clear(self) -> None:
        """Deletes every model's blocks, since those of an earlier version hold the same prompts."""
        self._resets.mark()
        try:
            with self._locked():
                self._delete_all()
                self._journal.rewrite()
        except OSError:
            # With no lock or no room, the files still go. The journal is set right later.
            self._reconciled = False
            self._delete_all()

    def sync(self) -> None:
        """Learns what other workers did, and tells them what this one used."""
        try:
            if self._touched or not self._reconciled or self._journal.has_news():
                with self._locked():
                    self._failing = False
        except OSError as error:
            if not self._failing:
                _log.warning("Cannot update --kv-disk, which costs cache hits: %s", error)
            self._failing = True

    def close(self) -> None:
        self._closed.set()
        self._thread.join(self._lock_timeout)

    def _follow(self) -> None:
        while not self._closed.wait(_RETRY_SECONDS if self._failing else _POLL_SECONDS):
            self.sync()
        self.sync()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the folder's lock, with the index up to date."""
        with self._folder.locked(self._lock_timeout):
            intact = self._journal.catch_up()
            if not (intact and self._reconciled):
                self._reconciled = False
                if self._reconcile() or not intact:
                    self._rewrite_journal()
                self._reconciled = True
            keys = [self._touched.popleft() for _ in range(len(self._touched))]
            # Each key's last use is the one that counts.
            last_uses = reversed(dict.fromkeys(reversed(keys)))
            with contextlib.suppress(OSError):  # A full disk must not stop the evictions.
                self._journal.record((k, self._index.get(k)) for k in last_uses if self.has(k))
            yield

    def _reconcile(self) -> bool:
        """Makes the index agree with the files, and deletes those that killed writers left.

        Returns whether the index changed.
        """
        missing, unknown = set(self._index.oldest_first()), []
        for key, found in self._folder.scan():
            entry = self._index.get(key)
            if not (found.complete or self._is_being_written(key, found)):
                self._folder.file(key, found).unlink(missing_ok=True)
            elif entry and entry._replace(size=0) == found:
                missing.discard(key)
            else:
                status = self._folder.file(key, found).stat()
                unknown.append((status.st_mtime_ns, key, found._replace(size=status.st_size)))
        for key in missing:
            self._index.remove(key)
        for _, key, entry in sorted(unknown, key=lambda each: each[0]):
            if self._index.get(key):  # One file of each key is enough.
                self._folder.file(key, entry).unlink(missing_ok=True)
            else:
                self._index.put(key, entry)
        changed = bool(missing or unknown or self._index.in_the_way())
        while oldest := self._index.in_the_way():
            self._forget(oldest)
        return changed

    def _rewrite_journal(self) -> None:
        while True:
            try:
                return self._journal.rewrite()
            except OSError as error:
                if error.errno not in FULL or not (oldest := self._index.oldest()):
                    raise
                self._forget(oldest)

    def _write(self, key: bytes, entry: Entry, data: BlockData, since: float) -> None:
        if (file := self._reserve(key, entry, since)) is None:
            return
        part, complete = self._folder.file(key, entry), entry._replace(complete=True)
        with file:
            try:
                write_block(file, data)
                with self._locked():
                    # An eviction or a reset may have taken it meanwhile.
                    if part.exists() and os.path.samestat(part.stat(), os.fstat(file.fileno())):
                        part.replace(self._folder.file(key, complete))
                        self._journal.record([(key, complete)])
            except OSError:
                part.unlink(missing_ok=True)
                self.discard(key)
                raise

    def _reserve(self, key: bytes, entry: Entry, since: float) -> FileIO | None:
        """An empty file, counted at its full size. None if the block is there, or is coming."""
        with self._locked():
            if since < self._resets.latest():
                raise OSError(errno.ESTALE, "The folder was reset after this block's job began")
            if known := self._index.get(key):
                if known.complete or self._is_being_written(key, known):
                    self.touch([key])
                    return None
                self._delete(key)
            while oldest := self._index.in_the_way(entry.size):
                self._delete(oldest)
            try:
                self._journal.record([(key, entry)])
                file = open_private(self._folder.file(key, entry), "w")
            except OSError:
                self._delete(key)
                raise
            try_lock(file)
            return file

    def _is_being_written(self, key: bytes, entry: Entry) -> bool:
        """A writer holds a lock on its file, which ends with its process."""
        try:
            with open_private(self._folder.file(key, entry), "r+") as file:
                return not try_lock(file)
        except FileNotFoundError:
            return False

    def _shed(self, size: int) -> None:
        with self._locked():
            target = self.used_bytes - size
            while self.used_bytes > target and (oldest := self._index.oldest()):
                self._delete(oldest)

    def _delete(self, key: bytes) -> None:
        self._forget(key)
        # If the journal cannot be written, other workers only overstate the space in use.
        with contextlib.suppress(OSError):
            self._journal.record([(key, None)])

    def _forget(self, key: bytes) -> None:
        """Removes a block, and leaves the journal as it is."""
        if entry := self._index.get(key):
            self._index.remove(key)
            # Both names, as a writer may have died between renaming its file and recording that.
            for complete in (False, True):
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    self._folder.file(key, entry._replace(complete=complete)).unlink()

    def _delete_all(self) -> None:
        for key in self._index.oldest_first():
            self._index.remove(key)
        for key, entry in self._folder.scan():
            self._folder.file(key, entry).unlink(missing_ok=True)
