"""Counts workers by fingerprint. With more than one, a request's answer depends on its worker."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from instep_router.types.events import WorkerStatus


class FingerprintGauge(Collector):
    def __init__(self, workers: Callable[[], Sequence[WorkerStatus]]) -> None:
        self._workers = workers

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(
            "instep_fingerprint_workers",
            "Workers that take requests, by the fingerprint of their answers.",
            labels=["fingerprint"],
        )
        counts = Counter(
            worker.fingerprint
            for worker in self._workers()
            if worker.counted and worker.state == "ready"
            if worker.info and not worker.info.prefill_only
        )
        for fingerprint, count in counts.items():
            family.add_metric([fingerprint], count)
        yield family
