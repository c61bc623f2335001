"""How many cores and how much memory this process may use, container limits included."""

import os
from collections.abc import Iterator
from pathlib import Path


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _statistic(path: Path, name: str) -> int | None:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if row and row[0] == name), None)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and each above it, since any of them can set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            inside = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (inside, *inside.parents))


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be used without swapping or meeting a limit."""
    kilobytes = _statistic(root / "proc/meminfo", "MemAvailable:")
    if kilobytes is None:
        import psutil

        return int(psutil.virtual_memory().available)
    free = kilobytes * 1024
    for folder in _cgroup_folders(root, "memory"):
        for limit_file, usage_file, total in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := _number(folder / limit_file)) is not None:
                # Usage counts cached files, such as the weights just read, which can be dropped.
                files = sum(
                    _statistic(folder / "memory.stat", f"{total}{kind}_file") or 0
                    for kind in ("active", "inactive")
                )
                free = min(free, limit - (_number(folder / usage_file) or 0) + files)
    return max(free, 0)


def resident_memory() -> int:
    """Bytes of this process."""
    if pages := _read(Path("/proc/self/statm")).split():
        return int(pages[1]) * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return int(psutil.Process().memory_info().rss)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on one core only competes for its vector units."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = os.cpu_count() or 1
    for folder in _cgroup_folders(root, "cpu"):
        quota = _read(folder / "cpu.max").split() or [
            _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if all(part.isdigit() for part in quota):
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(cores, 1)
