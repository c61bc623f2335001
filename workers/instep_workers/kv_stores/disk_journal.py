"""The journal through which the workers that share a folder keep one index of it."""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

from instep_workers.kv_stores.disk_folder import SCOPE_BYTES, open_private, write_all
from instep_workers.kv_stores.index import BlockIndex, Entry

Change = tuple[bytes, Entry | None]
"""A key with its entry, which becomes the most recently used, or with None if it is gone."""

# A checksum of the rest, flags, key, scope, prefix hash and size.
_RECORD = struct.Struct(f"<IB32s{SCOPE_BYTES}sqQ")
_PRESENT, _COMPLETE, _HAS_HASH = 1, 2, 4
_ID_BYTES = 16
# It is written afresh when it has this many records for each block, and some to spare.
_RECORDS_PER_BLOCK = 4
_SPARE_RECORDS = 256


class Journal:
    """A file of changes to an index: a random id, which a rewrite renews, and then records.

    Each worker replays the others' records, so all evict in one order and count one total, and none
    has to list the folder again. Only `has_news` may be called without the folder's lock.
    """

    def __init__(self, folder: Path, index: BlockIndex) -> None:
        self._path = folder / "journal"
        self._index = index
        self._id = b""
        self._offset = 0
        """How much of the file is in the index."""

    def has_news(self) -> bool:
        try:
            with open_private(self._path, "r") as file:
                return (file.read(_ID_BYTES), file.seek(0, os.SEEK_END)) != (self._id, self._offset)
        except FileNotFoundError:
            return True

    def catch_up(self) -> bool:
        """Replays what others wrote. False if the file is missing or damaged: then `rewrite` it."""
        try:
            with open_private(self._path, "r") as file:
                journal_id = file.read(_ID_BYTES)
                start = file.seek(self._offset if journal_id == self._id else _ID_BYTES)
                data, size = file.readall(), file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return False
        unseen = set(self._index.oldest_first()) if journal_id != self._id else set()
        for at in range(0, len(data), _RECORD.size):
            if (change := _unpack(data[at : at + _RECORD.size])) is None:
                return False
            self._apply(change)
            unseen.discard(change[0])
        if size < max(start, _ID_BYTES):
            return False
        for key in unseen:
            self._index.remove(key)
        self._id, self._offset = journal_id, size
        return True

    def record(self, changes: Iterable[Change]) -> None:
        """After `catch_up`. The index changes even if the file cannot."""
        records = bytearray()
        for change in changes:
            self._apply(change)
            records += _pack(change)
        if not records:
            return
        with open_private(self._path, "a") as file:
            try:
                write_all(file, memoryview(records))
            except OSError:
                file.truncate(self._offset)
                raise
        self._offset += len(records)
        if self._offset > (_RECORDS_PER_BLOCK * len(self._index) + _SPARE_RECORDS) * _RECORD.size:
            # If the journal cannot be compacted, the long one is still valid.
            with contextlib.suppress(OSError):
                self.rewrite()

    def rewrite(self) -> None:
        """Replaces the file with one record for each of the index's entries."""
        journal_id, fresh = os.urandom(_ID_BYTES), self._path.with_suffix(".new")
        data = journal_id + b"".join(
            _pack((k, self._index.get(k))) for k in self._index.oldest_first()
        )
        try:
            with open_private(fresh, "w") as file:
                write_all(file, memoryview(data))
            fresh.replace(self._path)
        finally:
            fresh.unlink(missing_ok=True)
        self._id, self._offset = journal_id, len(data)

    def _apply(self, change: Change) -> None:
        key, entry = change
        if entry:
            self._index.put(key, entry)
        else:
            self._index.remove(key)


def _pack(change: Change) -> bytes:
    key, entry = change
    flags = 0
    if entry:
        flags = _PRESENT | _COMPLETE * entry.complete | _HAS_HASH * (entry.prefix_hash is not None)
    size, prefix_hash, scope, _ = entry or Entry(0, None)
    body = _RECORD.pack(0, flags, key, scope, prefix_hash or 0, size)[4:]
    return zlib.crc32(body).to_bytes(4, "little") + body


def _unpack(record: bytes) -> Change | None:
    if len(record) < _RECORD.size:
        return None
    checksum, flags, key, scope, prefix_hash, size = _RECORD.unpack(record)
    if checksum != zlib.crc32(record[4:]):
        return None
    entry = Entry(size, prefix_hash if flags & _HAS_HASH else None, scope, bool(flags & _COMPLETE))
    return key, entry if flags & _PRESENT else None
