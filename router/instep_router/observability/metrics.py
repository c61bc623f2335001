"""The counters and histograms. No label holds anything that a caller chose."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, zip_longest
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from instep_core.messages import Load, MissReason, Started
from instep_router.observability.gpu_metrics import GpuErrors
from instep_router.observability.key_metrics import KeyMetrics
from instep_router.observability.tier_metrics import TierMetrics

_WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)


class _TokenGaps(Collector):
    """A lock-free histogram of inter-token latency. The library's takes two locks a token."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_TOKEN_BUCKETS) + 1)
        self._seconds = 0.0

    def observe(self, seconds: float, tokens: int) -> None:
        """Tokens that arrive together share the gap."""
        self._counts[bisect_left(_TOKEN_BUCKETS, seconds / tokens)] += tokens
        self._seconds += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        bounds = [*(str(float(bound)) for bound in _TOKEN_BUCKETS), "+Inf"]
        yield HistogramMetricFamily(
            "instep_time_between_tokens_seconds",
            "From one token of a choice to the next.",
            buckets=list(zip(bounds, accumulate(self._counts), strict=True)),
            sum_value=self._seconds,
        )


class Metrics:
    """One router's Prometheus registry, with its counters and histograms."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.first_token_seconds = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self.between_tokens_seconds = _TokenGaps()
        self.registry.register(self.between_tokens_seconds)
        self.request_seconds = self._histogram(
            "request_duration_seconds", "From arrival to the last token, for completed requests."
        )
        self._queue_seconds = self._histogram(
            "queue_time_seconds", "How long a choice waited in a worker's queue."
        )
        self.finished = self._counter(
            "requests_finished_total", "Admitted requests that have ended.", "outcome"
        )
        self.rejected = self._counter(
            "requests_rejected_total",
            "Requests that found no room or no worker, or met a limit.",
            "reason",
        )
        for outcome in ("completed", "cancelled", "failed"):
            self.finished.labels(outcome)
        for reason in ("overloaded", "rate_limited", "unavailable"):
            self.rejected.labels(reason)
        self.keys = KeyMetrics()
        self.registry.register(self.keys)
        self.generated_tokens = self._counter("generated_tokens_total", "Tokens in answers.")
        self.pooled_texts = self._counter("pooled_texts_total", "Texts embedded or reranked.")
        self.truncated_texts = self._counter(
            "truncated_texts_total", "Embedded or reranked texts that were cut to fit."
        )
        self.failovers = self._counter(
            "failovers_total", "Choices moved to another worker.", "reason"
        )
        self.failover_pause_seconds = self._histogram(
            "failover_pause_seconds", "From a moved choice's last token to its next."
        )
        self.isolated = self._counter(
            "isolated_requests_total", "Choices that ran alone, after losing two workers."
        )
        self.prefills = self._counter(
            "prefills_total", "Long prompts, by what came of a prefill worker's part.", "outcome"
        )
        for outcome in ("completed", "cancelled", "failed", "declined"):
            self.prefills.labels(outcome)
        self.restarts = self._counter("worker_restarts_total", "Workers replaced.", "reason")
        """Only one router counts them, so that sums over routers are right."""
        for reason in ("crash", "stall"):
            self.restarts.labels(reason)
            self.failovers.labels(reason)
        self.failovers.labels("drain")
        self.response_saves = self._counter(
            "response_saves_total", "Responses that were to be stored.", "outcome"
        )
        for outcome in ("stored", "no_room", "unavailable"):
            self.response_saves.labels(outcome)
        self._prompt_tokens = self._counter("prompt_tokens_total", "Prompt tokens of each choice.")
        self._cached_tokens = self._counter(
            "cached_prompt_tokens_total", "Prompt tokens from the prefix cache, a tier or a peer."
        )
        self._computed_tokens = self._counter(
            "computed_tokens_total", "Tokens that went through the model."
        )
        self._steps = self._counter("steps_total", "Batches that went through the model.")
        self._preemptions = self._counter(
            "preemptions_total", "Times that a running choice gave up its cache pages."
        )
        self.position_violations = self._counter(
            "position_violations_total", "Steps or tokens at a wrong position. It should be zero."
        )
        self._missed_tokens = self._counter(
            "missed_prompt_tokens_total", "Prompt tokens that the prefix cache lacked.", "reason"
        )
        for reason in get_args(MissReason):
            self._missed_tokens.labels(reason)
        self._tiers = TierMetrics(self._counter)
        self._gpu_errors = GpuErrors(
            self._counter("gpu_errors_total", "Errors that a GPU reported.", "gpu", "kind")
        )
        self.adapter_changes = self._counter(
            "adapter_changes_total", "Calls that load or unload an adapter.", "outcome"
        )
        for outcome in ("loaded", "unloaded", "failed"):
            self.adapter_changes.labels(outcome)
        self._adapter_loads = self._counter(
            "adapter_loads_total", "Times that a worker took an adapter into its memory."
        )
        self._adapter_evictions = self._counter(
            "adapter_evictions_total", "Times that a worker dropped an adapter to make room."
        )
        self._images = self._counter(
            "images_encoded_total", "Images, or tiles of one, that went through the encoder."
        )
        self._proposed = self._counter(
            "draft_tokens_proposed_total", "Drafted tokens that the model checked.", "position"
        )
        self._accepted = self._counter(
            "draft_tokens_accepted_total", "Drafted tokens that the model agreed with.", "position"
        )
        self._proposed.labels(1)
        self._accepted.labels(1)
        self._drafter_failures = self._counter(
            "drafter_failures_total", "Times that a drafter failed and was switched off."
        )

    def observe_start(self, prompt_tokens: int, started: Started) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._cached_tokens.inc(started.cached_tokens)
        self._queue_seconds.observe(started.queue_seconds)

    def observe_load(self, before: Load, now: Load) -> None:
        """Adds what one worker's totals gained, so the counters outlive that worker."""
        for counter, gain in (
            (self._steps, now.steps_total - before.steps_total),
            (self._computed_tokens, now.computed_tokens_total - before.computed_tokens_total),
            (self._images, now.images_encoded_total - before.images_encoded_total),
            (self._drafter_failures, now.drafter_failures_total - before.drafter_failures_total),
            (self._adapter_loads, now.adapter_loads_total - before.adapter_loads_total),
            (self._adapter_evictions, now.adapter_evictions_total - before.adapter_evictions_total),
            (self._preemptions, now.preemptions_total - before.preemptions_total),
            (
                self.position_violations,
                now.position_violations_total - before.position_violations_total,
            ),
        ):
            if gain > 0:
                counter.inc(gain)
        self._gpu_errors.observe(before.gpus, now.gpus)
        if now.sources:
            self._tiers.observe(before.sources, now.sources)
        missed_before = dict(before.missed_tokens_total)
        for reason, total in now.missed_tokens_total:
            if (gain := total - missed_before.get(reason, 0)) > 0:
                self._missed_tokens.labels(reason).inc(gain)
        for counter, old, new in (
            (self._proposed, before.proposed_drafts_total, now.proposed_drafts_total),
            (self._accepted, before.accepted_drafts_total, now.accepted_drafts_total),
        ):
            for position, (was, total) in enumerate(zip_longest(old, new, fillvalue=0), 1):
                if total > was:
                    counter.labels(position).inc(total - was)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"instep_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"instep_{name}", meaning, buckets=_WAIT_BUCKETS, registry=self.registry)
