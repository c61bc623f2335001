"""A disk that workers share and that outlives them, with no files."""

import asyncio
import errno

from instep_workers.kv_stores.index import BlockIndex, Entry

_POLL_SECONDS = 0.25


class Disk:
    """The folder: its blocks, and a journal from which each worker learns of them a little late."""

    def __init__(self, capacity_bytes):
        self.capacity_bytes = capacity_bytes
        self.files = {}
        self.journal = []
        self.readers = []
        self.full = False


class SimDiskStore:
    """One worker's view of a `Disk`, on the real index. `wake` follows news of the others."""

    tier = "disk"

    def __init__(self, disk, scope, wake):
        self.capacity_bytes = disk.capacity_bytes
        self._disk, self._scope, self._wake = disk, scope.encode(), wake
        self._index = BlockIndex(disk.capacity_bytes, self._scope)
        self.has, self.touch = self._index.has, self._index.touch
        self.take_changes = self._index.take_changes
        self._read = 0
        self.polling = False
        self._catch_up()
        disk.readers.append(self)

    @property
    def used_bytes(self):
        return self._index.used_bytes

    def load(self, key):
        if not self.has(key):
            return None
        if key not in self._disk.files:
            self.discard(key)
        return self._disk.files.get(key)

    def save(self, key, data, prefix_hash, since=None):
        if self._disk.full:
            raise OSError(errno.ENOSPC, "No space left on device")
        self._catch_up()
        if self._index.could_hold(data.nbytes) and not self.has(key):
            while oldest := self._index.in_the_way(data.nbytes):
                self.discard(oldest)
            self._disk.files[key] = data
            self._record(key, Entry(data.nbytes, prefix_hash, self._scope))

    def discard(self, key):
        self._disk.files.pop(key, None)
        self._record(key, None)

    def clear(self):
        self._catch_up()
        for key in self._index.oldest_first():
            self.discard(key)

    def close(self):
        self._disk.readers.remove(self)

    def _record(self, key, entry):
        self._disk.journal.append((key, entry))
        self._catch_up()
        for reader in self._disk.readers:
            if reader is not self and not reader.polling:
                reader.polling = True
                asyncio.get_running_loop().call_later(_POLL_SECONDS, reader._poll)

    def _poll(self):
        self.polling = False
        self._catch_up()
        self._wake()

    def _catch_up(self):
        for key, entry in self._disk.journal[self._read :]:
            if entry:
                self._index.put(key, entry)
            else:
                self._index.remove(key)
        self._read = len(self._disk.journal)
