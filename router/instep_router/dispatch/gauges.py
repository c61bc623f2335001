"""The gauges. They are read when scraped, so none can be left stale by an idle cluster."""

from collections.abc import Callable, Iterator
from typing import get_args

import psutil
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from instep_core.messages import Load
from instep_router.dispatch.admission import Admission
from instep_router.dispatch.pool import WorkerPool
from instep_router.observability.gpu_metrics import gpu_gauges
from instep_router.types.events import WorkerState

_LOAD_SUMS = {
    "requests_loading": ("loading", "Waiting choices whose pages come from a tier or a peer."),
    "kv_pages_in_use": ("pages_in_use", "Pages held by live requests."),
    "kv_pages_cached": ("pages_cached", "Pages held by the prefix cache alone."),
    "kv_pages_capacity": ("pages_total", "Pages in all caches."),
    "snapshot_bytes": ("snapshot_bytes", "Saved recurrent state."),
    "encoder_cache_bytes": ("encoder_cache_bytes", "Embeddings of images seen before."),
}
_TIER_SIZES = {
    "used_bytes": "Blocks in a worker's host memory, or on its disk.",
    "capacity_bytes": "The most that a tier holds.",
}


class Gauges(Collector):
    """Reads the pool for Prometheus. Each worker is in the sums of one router only."""

    def __init__(self, pool: WorkerPool, admission: Admission, serving: Callable[[], bool]) -> None:
        self._pool = pool
        self._admission = admission
        self._serving = serving

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pool = self._pool
        # These loads hold the jobs of all routers, as an autoscaler needs.
        ready = [worker.load for worker in pool.admitting()]
        pages = sum(load.pages_total for load in ready)
        workers = [status for status in pool.statuses() if status.counted]
        # A prefill worker's jobs are parts of choices that other workers hold.
        answering = [w for w in workers if not (w.info and w.info.prefill_only)]
        running = sum(worker.load.running for worker in answering)
        yield _gauge("requests_running", "Choices being computed.", running)
        for name, (field, meaning) in _LOAD_SUMS.items():
            yield _gauge(name, meaning, sum(getattr(worker.load, field) for worker in workers))
        yield _gauge(
            "requests_waiting",
            "Choices in a worker's queue, or waiting for a lost worker's replacement.",
            sum(worker.load.waiting for worker in answering) + len(pool.dispatcher.stranded),
        )
        yield _gauge(
            "queue_oldest_wait_seconds",
            "The longest wait of a choice that has not begun.",
            max((load.queue_seconds for load in ready), default=0.0),
        )
        yield _gauge(
            "kv_cache_usage_ratio",
            "The share of the ready workers' pages that live requests hold.",
            sum(load.pages_in_use for load in ready) / max(pages, 1),
        )
        yield _gauge(
            "admission_usage_ratio",
            "How full the queue is. From 1, requests are refused.",
            self._admission.usage(pool.admitting()),
        )
        yield _gauge("routers_serving", "1 if this router takes requests.", self._serving())
        resident = psutil.Process().memory_info().rss
        yield _gauge("router_memory_bytes", "Resident in this router's process.", resident)

        states = {state: sum(w.state == state for w in workers) for state in get_args(WorkerState)}
        admitting = sum(worker.state == "ready" for worker in answering)
        yield _gauge("workers_ready", "Workers that take requests.", admitting)
        yield _gauge(
            "prefill_workers_ready",
            "Prefill workers that take prompts.",
            states["ready"] - admitting,
        )
        yield _gauge(
            "prefill_requests",
            "Prompts on prefill workers, running or waiting.",
            sum(w.load.running + w.load.waiting for w in workers if w.info and w.info.prefill_only),
        )
        yield _gauge(
            "directory_entries",
            "Prefixes that this router knows of, once for each worker and tier that has them.",
            pool.dispatcher.policy.directory.entries,
        )
        yield _labelled("workers", "Workers in each state.", "state", states)
        loads = {w.id: w.load for w in workers if w.state in ("ready", "draining")}
        yield _labelled(
            "worker_memory_bytes",
            "Resident in a worker's first process.",
            "worker",
            {id_: load.memory_bytes for id_, load in loads.items()},
        )
        yield _labelled(
            "worker_requests",
            "Choices on a worker, running or waiting.",
            "worker",
            {id_: load.running + load.waiting for id_, load in loads.items()},
        )
        yield from _tier_gauges(loads)
        yield from gpu_gauges(loads)


def _tier_gauges(loads: dict[str, Load]) -> Iterator[GaugeMetricFamily]:
    """By worker, since those that share a disk each report all of it."""
    for field, meaning in _TIER_SIZES.items():
        family = GaugeMetricFamily(f"instep_kv_tier_{field}", meaning, labels=["tier", "worker"])
        for id_, load in loads.items():
            for tier in load.sources:
                if tier.capacity_bytes:
                    family.add_metric([tier.source, id_], getattr(tier, field))
        yield family


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"instep_{name}", meaning, float(value))


def _labelled(name: str, meaning: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"instep_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
