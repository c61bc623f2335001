"""The gauges of adapters. Only one has names in its labels, and that one is a single series."""

import time
from collections.abc import Collection, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from instep_router.adapters.service import Adapters
from instep_router.dispatch.pool import WorkerPool
from instep_router.requests.generation import Generation

MAX_LISTED = 256


class AdapterGauges(Collector):
    """`generations` is the router's live collection of open requests."""

    def __init__(
        self, adapters: Adapters, pool: WorkerPool, generations: Collection[Generation]
    ) -> None:
        self._adapters = adapters
        self._pool = pool
        self._generations = generations

    def collect(self) -> Iterator[GaugeMetricFamily]:
        loads = [status.load for status in self._pool.statuses() if status.counted]
        for name, meaning, value in (
            ("adapters", "Adapters that can be asked for.", len(self._adapters.roster.all())),
            (
                "adapters_resident",
                "Adapters in memory, once for each worker that has them.",
                sum(len(load.adapters) for load in loads),
            ),
            (
                "adapter_memory_bytes",
                "What adapters take in workers.",
                sum(load.adapter_bytes for load in loads),
            ),
            (
                "adapter_snapshot_bytes",
                "This router's temporary files with adapters.",
                self._adapters.snapshots.bytes,
            ),
            (
                "requests_awaiting_adapters",
                "Waiting choices whose adapter is on its way, or has no room yet.",
                sum(load.awaiting_adapters for load in loads),
            ),
        ):
            yield GaugeMetricFamily(f"instep_{name}", meaning, value)
        # The picker reads only the newest series, which must not be an embedder's.
        if self._adapters.supported:
            yield self._for_gateway()

    def _for_gateway(self) -> GaugeMetricFamily:
        """vLLM's gauge, as the model server protocol of the Gateway API's picker describes it."""
        running: set[str] = set()
        waiting: set[str] = set()
        for generation in self._generations:
            if generation.adapter and not generation.ended:
                begun = any(choice.started for choice in generation.choices)
                (running if begun else waiting).add(generation.model)
        family = GaugeMetricFamily(
            "instep_lora_requests_info",
            "The adapters of this router's requests. The value is the time of the scrape.",
            labels=["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
        )
        most = sum(worker.max_adapters for worker in self._pool.ready())
        lists = (",".join(sorted(names)[:MAX_LISTED]) for names in (running, waiting))
        family.add_metric([str(most), *lists], time.time())
        return family
