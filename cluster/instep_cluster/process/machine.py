"""What this machine shows about why one of its processes was lost."""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
import tempfile
from collections import deque
from pathlib import Path
from typing import NoReturn

# A Unix socket's path holds 103 bytes on macOS, and Ray puts its sockets 50 bytes below this.
LONGEST_TEMP_ROOT = 50
SHARED_MEMORY = "/dev/shm"
VMSTAT = Path("/proc/vmstat")
# A write that fails often leaves a few blocks free.
FULL_BYTES = 2**20
WATCH_SECONDS = 5.0
SMALLEST_OBJECT_STORE = 128 * 2**20
LARGEST_OBJECT_STORE = 2**30

logger = logging.getLogger(__name__)


def temp_root() -> str:
    """Where Ray keeps its sockets and logs."""
    try:
        root = tempfile.gettempdir()
    except FileNotFoundError:  # No candidate could be written to.
        return os.environ.get("TMPDIR", "/tmp")
    return root if len(os.fsencode(root)) <= LONGEST_TEMP_ROOT else "/tmp"


def ray_folder(private_folder: str) -> str:
    """Ray opens its folder to every user, with the socket of its object store. So it is nested."""
    return f"{private_folder}/ray"


def object_store_bytes() -> int:
    """The size of Ray's store, through which pages and large messages pass, each briefly."""
    try:
        shared = shutil.disk_usage(SHARED_MEMORY).free
    except OSError:
        shared = 0
    # Ranks talk through the rest.
    return min(max(shared // 4, SMALLEST_OBJECT_STORE), LARGEST_OBJECT_STORE)


def full_disks() -> str:
    """Sentences that name each full disk that Ray needs, or nothing."""
    advice = {
        temp_root(): "Ray cannot start a process or pass on its log without it. "
        "Free some space, or set TMPDIR to another disk.",
        SHARED_MEMORY: "Ray passes large messages through it. Free some space, or enlarge it.",
    }
    return " ".join(
        f"The disk of {folder} on {socket.gethostname()} is full. {what_to_do}"
        for folder, what_to_do in advice.items()
        if _is_full(folder)
    )


async def watch_disks() -> NoReturn:
    """Warns as a disk fills, since the routers' and workers' logs stop there."""
    known = ""
    while True:
        if (full := full_disks()) and full != known:
            logger.warning("%s", full)
        known = full
        await asyncio.sleep(WATCH_SECONDS)


def _is_full(folder: str) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    # Root may use the reserved blocks. A file system with no limit reports a total of zero.
    blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    no_blocks = disk.f_blocks > 0 and blocks * disk.f_frsize < FULL_BYTES
    return no_blocks or (disk.f_files > 0 and disk.f_ffree == 0)


class OomWatch:
    """Tells whether the kernel ended a process for memory just as a watched one went silent."""

    def __init__(self) -> None:
        # The last two counts, since a process's last heartbeat may be read after its death.
        self._counts = deque([_oom_kills()], maxlen=2)

    def note_alive(self) -> None:
        self._counts.append(_oom_kills())

    def killed(self) -> bool | None:
        """None where the system does not say."""
        before, now = self._counts[0], _oom_kills()
        return None if before is None or now is None else now > before


def _oom_kills() -> int | None:
    """The kernel's count of OOM kills, including those at a container's limit."""
    with contextlib.suppress(OSError):
        for line in VMSTAT.read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return None
