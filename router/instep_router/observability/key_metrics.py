"""Usage by key. A label is a key's name, and never anything made from its secret."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from instep_router.access.key_files import OTHER, UNNAMED

MAX_NAMES = 128
"""The first so many that are used get a label of their own."""

_COUNTERS = {
    "requests": "Admitted requests.",
    "prompt_tokens": "Tokens in the prompts of admitted requests.",
    "generated_tokens": "Tokens in answers.",
}


@dataclass(slots=True)
class KeyUsage:
    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    overloaded: int = 0
    rate_limited: int = 0
    open_requests: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0


class KeyMetrics(Collector):
    def __init__(self) -> None:
        self._usage = {UNNAMED: KeyUsage()}

    def of(self, name: str) -> KeyUsage:
        label = name or UNNAMED
        if label not in self._usage and len(self._usage) > MAX_NAMES:
            label = OTHER
        return self._usage.get(label) or self._usage.setdefault(label, KeyUsage())

    def collect(self) -> Iterator[Metric]:
        every = list(self._usage.items())
        for field, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"instep_key_{field}", meaning, labels=["key"])
            for label, usage in every:
                counter.add_metric([label], getattr(usage, field))
            yield counter
        rejected = CounterMetricFamily(
            "instep_key_requests_rejected", "Requests that got 429.", labels=["key", "reason"]
        )
        open_requests = GaugeMetricFamily(
            "instep_key_requests_open", "Admitted requests that are not over.", labels=["key"]
        )
        waits = SummaryMetricFamily(
            "instep_key_time_to_first_token_seconds", "From a request's arrival.", labels=["key"]
        )
        for label, usage in every:
            rejected.add_metric([label, "overloaded"], usage.overloaded)
            rejected.add_metric([label, "rate_limited"], usage.rate_limited)
            open_requests.add_metric([label], usage.open_requests)
            waits.add_metric([label], usage.first_tokens, usage.first_token_seconds)
        yield from (rejected, open_requests, waits)
