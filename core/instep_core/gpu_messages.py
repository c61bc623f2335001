"""What a worker reports about its GPUs."""

from dataclasses import dataclass, field
from typing import Literal

GpuError = Literal["ecc_corrected", "ecc_uncorrected", "xid", "xid_application"]
Throttle = Literal["power_cap", "thermal", "hardware"]


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuLoad:
    """One rank's GPU, as NVML last saw it. None is a value that it did not give."""

    rank: int
    host: str
    uuid: str = ""
    """As `nvidia-smi -L` shows it. Empty until NVML has found the device."""
    responding: bool = True
    """False if the GPU has fallen off the bus, or a call about it does not return."""
    memory_used_bytes: int | None = None
    memory_capacity_bytes: int | None = None
    utilization_ratio: float | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    throttled_by: tuple[Throttle, ...] | None = None
    uncorrected_ecc_errors: int | None = None
    """Since the driver was loaded or the GPU reset, so also from before this worker."""
    last_xid: int | None = None
    errors_total: dict[GpuError, int] = field(default_factory=dict)
