"""The table of GPUs that `instep top` and `instep status` show."""

from collections.abc import Iterable

from pydantic import BaseModel

from instep._cli.terminal import printable

GPU_HEADINGS = ("WORKER", "RANK", "HOST", "BUSY", "GIB", "TEMP", "WATTS", "HEALTH")


class GpuStats(BaseModel):
    rank: int
    host: str = ""
    responding: bool = True
    memory_used_bytes: int | None = None
    memory_capacity_bytes: int | None = None
    utilization_ratio: float | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    throttled_by: list[str] | None = None
    uncorrected_ecc_errors: int | None = None
    last_xid: int | None = None


def gpu_rows(worker: str, gpus: Iterable[GpuStats]) -> list[list[str]]:
    return [[printable(cell) for cell in (worker, *_cells(gpu))] for gpu in gpus]


def _cells(gpu: GpuStats) -> list[str]:
    used, capacity = gpu.memory_used_bytes, gpu.memory_capacity_bytes
    problems = [
        *([] if gpu.responding else ["not responding"]),
        *([f"Xid {gpu.last_xid}"] if gpu.last_xid else []),
        *([f"{count} uncorrected ECC"] if (count := gpu.uncorrected_ecc_errors) else []),
        *(f"slowed: {reason}" for reason in gpu.throttled_by or ()),
    ]
    return [
        str(gpu.rank),
        gpu.host,
        _figure(gpu.utilization_ratio, "{:.0%}"),
        "-" if used is None or capacity is None else f"{used / 2**30:.1f}/{capacity / 2**30:.1f}",
        _figure(gpu.temperature_celsius, "{}C"),
        _figure(gpu.power_watts, "{:.0f}"),
        ", ".join(problems) or "ok",
    ]


def _figure(value: float | None, layout: str) -> str:
    return "-" if value is None else layout.format(value)
