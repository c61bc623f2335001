"""One versioned document, and the blobs that it names.

Like the table of contexts, this code is sent to Ray's head. So it imports only the standard
library, and its calls take and return only built-in types.
"""

import contextlib
import math
import sqlite3
import time
from collections.abc import Callable, Sequence
from typing import Literal

CALLS_VERSION = 1
"""Raise it when a call or the document changes: routers of one version share a table."""

UPLOAD_SECONDS = 300.0
"""How long a blob that the document does not name is kept after its last chunk."""

WriteOutcome = Literal["written", "changed", "incomplete"]


class RegistryTable:
    """A document that is replaced by compare-and-swap, with its blobs in chunks on disk.

    A blob is uploaded first, and a write then names it. A later write frees it. Times are in
    seconds: all is dropped after `keep` of them without a read or a write.
    """

    def __init__(self, *, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._version, self._document, self._expiry = "", b"", math.inf
        self._leases: dict[str, float] = {}
        self._sizes: dict[str, int] = {}
        self._uploads: dict[str, float] = {}
        """When each blob that the document does not name expires."""
        # With no name, SQLite makes a private temporary file, which even a kill cannot leave.
        self._chunks = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._chunks.executescript(
            "PRAGMA page_size = 65536; PRAGMA auto_vacuum = FULL; PRAGMA secure_delete = OFF;"
            "CREATE TABLE chunks (blob TEXT, number INT, data BLOB, PRIMARY KEY (blob, number))"
        )

    def read(
        self, known: str, holder: str, lease: float, keep: float
    ) -> tuple[str, bytes | None, tuple[str, ...]]:
        """The version, the document unless that version is `known`, and who holds a lease.

        It renews the lease of `holder`, if that is not empty.
        """
        self.expire()
        self._expiry = self._clock() + keep
        if holder:
            self._leases[holder] = self._clock() + lease
        document = None if known == self._version else self._document
        return self._version, document, tuple(self._leases)

    def write(
        self,
        known: str,
        version: str,
        document: bytes,
        added: Sequence[tuple[str, int]],
        removed: Sequence[str],
        keep: float,
    ) -> WriteOutcome:
        """Replaces the version `known`. `added` has each newly named blob, with its size."""
        self.expire()
        if self._version == version:  # The call was sent twice.
            return "written"
        if self._version != known:
            return "changed"
        if any(self._sizes.get(blob) != size for blob, size in added):
            return "incomplete"
        self._version, self._document, self._expiry = version, document, self._clock() + keep
        for blob, _ in added:
            self._uploads.pop(blob, None)
        for blob in removed:
            self._drop(blob)
        return "written"

    def put(self, blob: str, number: int, chunk: bytes, max_bytes: int) -> bool:
        """Returns whether there was room. A chunk that is there already stays as it is."""
        self.expire()
        if blob in self._uploads or blob not in self._sizes:
            self._uploads[blob] = self._clock() + UPLOAD_SECONDS
        find = "SELECT 1 FROM chunks WHERE blob = ? AND number = ?"
        if self._chunks.execute(find, (blob, number)).fetchone():
            return True
        if sum(self._sizes.values()) + len(chunk) <= max_bytes:
            with contextlib.suppress(sqlite3.OperationalError):  # The disk is full.
                self._chunks.execute("INSERT INTO chunks VALUES (?, ?, ?)", (blob, number, chunk))
                self._sizes[blob] = self._sizes.get(blob, 0) + len(chunk)
                return True
        return False

    def get(self, blob: str, number: int) -> bytes | None:
        find = "SELECT data FROM chunks WHERE blob = ? AND number = ?"
        row = self._chunks.execute(find, (blob, number)).fetchone()
        return row[0] if row else None

    def abandon(self, blob: str) -> None:
        """Drops an upload, unless the document names it."""
        if blob in self._uploads:
            self._drop(blob)

    def expire(self) -> int:
        """Returns how many things are left to keep."""
        now = self._clock()
        self._leases = {holder: end for holder, end in self._leases.items() if end > now}
        for blob in [blob for blob, end in self._uploads.items() if end <= now]:
            self._drop(blob)
        if self._expiry <= now:
            self._version, self._document, self._expiry = "", b"", math.inf
            for blob in self._sizes.keys() - self._uploads.keys():
                self._drop(blob)
        return len(self._sizes) + bool(self._document)

    def close(self) -> None:
        self._chunks.close()

    def _drop(self, blob: str) -> None:
        self._chunks.execute("DELETE FROM chunks WHERE blob = ?", (blob,))
        self._sizes.pop(blob, None)
        self._uploads.pop(blob, None)
