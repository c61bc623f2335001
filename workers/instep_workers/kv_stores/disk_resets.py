"""How the workers that share a folder learn of a reset that no router has told them of."""

import contextlib
import math
import os
import time
from pathlib import Path


class ResetMark:
    """The time of the folder's last reset, as a file's time of change, which takes no room."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = self._read()
        self._latest = -math.inf

    def mark(self) -> None:
        self.latest()
        with contextlib.suppress(OSError):
            os.utime(self._path, ns=(time.time_ns(),) * 2, follow_symlinks=False)
        self._seen = self._read()

    def latest(self) -> float:
        """When another worker last reset the folder, by `time.monotonic`."""
        if (stamp := self._read()) is not None and stamp != self._seen:
            # Another machine's clock may be ahead, and must not stop saves until this one is there.
            age = max(time.time_ns() - stamp, 0) / 1e9
            self._seen, self._latest = stamp, max(self._latest, time.monotonic() - age)
        return self._latest

    def _read(self) -> int | None:
        with contextlib.suppress(OSError):
            return self._path.lstat().st_mtime_ns
        return None
