"""The metrics of the workers' GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client import Counter
from prometheus_client.core import GaugeMetricFamily

from instep_core.gpu_messages import GpuError, GpuLoad, Throttle
from instep_core.messages import Load

# Error counters outlive their workers. Past this many GPUs, those of the longest unseen go.
MAX_GPUS = 4096
# Each is a field of `GpuLoad`.
_GAUGES = {
    "responding": "0 if the GPU has fallen off the bus, or NVML's calls about it hang.",
    "memory_used_bytes": "GPU memory that any process has allocated.",
    "memory_capacity_bytes": "GPU memory that can be allocated.",
    "utilization_ratio": "The share of the time in which a kernel ran.",
    "temperature_celsius": "The temperature of the GPU's die.",
    "power_watts": "The power that the GPU's board draws.",
    "power_limit_watts": "The most that it may draw.",
    "uncorrected_ecc_errors": "Memory errors that ECC could not correct, since the GPU's reset.",
    "last_xid": "The code of the last Xid error under this worker.",
}
_LABELS = ["worker", "rank", "host", "gpu"]


class GpuErrors:
    """Counts errors by GPU and kind."""

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._seen: dict[str, None] = {}
        """The UUIDs that have series, with the latest last."""

    def observe(self, before: Sequence[GpuLoad], now: Sequence[GpuLoad]) -> None:
        """Adds what one worker's totals gained."""
        earlier = {gpu.rank: gpu.errors_total for gpu in before}
        for gpu in now:
            if gpu.uuid:
                self._touch(gpu.uuid)
                was = earlier.get(gpu.rank, {})
                for kind, total in gpu.errors_total.items():
                    if (gain := total - was.get(kind, 0)) > 0:
                        self._counter.labels(gpu.uuid, kind).inc(gain)

    def _touch(self, uuid: str) -> None:
        if uuid in self._seen:
            del self._seen[uuid]
        else:
            for kind in get_args(GpuError):
                self._counter.labels(uuid, kind)
        self._seen[uuid] = None
        if len(self._seen) > MAX_GPUS:
            del self._seen[oldest := next(iter(self._seen))]
            for kind in get_args(GpuError):
                self._counter.remove(oldest, kind)


def gpu_gauges(loads: Mapping[str, Load]) -> Iterator[GaugeMetricFamily]:
    """`loads` is by worker. A value that NVML did not give has no series."""
    gpus = [
        ([worker, str(gpu.rank), gpu.host, gpu.uuid], gpu)
        for worker, load in loads.items()
        for gpu in load.gpus
    ]
    for field, meaning in _GAUGES.items():
        family = GaugeMetricFamily(f"instep_gpu_{field}", meaning, labels=_LABELS)
        for labels, gpu in gpus:
            if (value := getattr(gpu, field)) is not None:
                family.add_metric(labels, float(value))
        yield family
    family = GaugeMetricFamily(
        "instep_gpu_throttled", "1 while the clocks are held down.", labels=[*_LABELS, "reason"]
    )
    for labels, gpu in gpus:
        if gpu.throttled_by is not None:
            for reason in get_args(Throttle):
                family.add_metric([*labels, reason], float(reason in gpu.throttled_by))
    yield family
