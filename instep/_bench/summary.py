"""Turns a trial into figures. Their names are those of the JSON output."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from instep._bench.errors import RequestError
from instep._bench.load import LoadTrial
from instep._bench.replies import TimedReply


@dataclass(frozen=True, slots=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Failures:
    kind: str
    count: int
    example: str
    advice: str


@dataclass(frozen=True, slots=True, kw_only=True)
class TrialSummary:
    """A trial's figures. Only completed requests count in tokens, speeds and times."""

    concurrency: int | None
    rate: float | None
    seconds: float
    completed: int
    failed: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    latency_seconds: dict[str, Spread | None]
    errors: list[Failures]


def spread(values: Sequence[float]) -> Spread | None:
    """Each percentile is a value that occurred: the least that so many are at or below."""
    if not values:
        return None
    ranked = np.percentile(values, (50, 90, 99, 100), method="inverted_cdf")
    return Spread(float(np.mean(values)), *map(float, ranked))


def latencies(replies: Sequence[TimedReply]) -> dict[str, list[float]]:
    paces = (reply.seconds_per_token for reply in replies)
    return {
        "first_token": [reply.first_token_seconds for reply in replies],
        "per_token": [pace for pace in paces if pace is not None],
        "gap": [gap for reply in replies for gap in reply.gaps],
        "request": [reply.seconds for reply in replies],
    }


def summarize(trial: LoadTrial) -> TrialSummary:
    replies = trial.replies
    output_tokens = sum(reply.completion_tokens for reply in replies)
    return TrialSummary(
        concurrency=trial.level.concurrency,
        rate=trial.level.rate,
        seconds=trial.seconds,
        completed=len(replies),
        failed=len(trial.failures),
        prompt_tokens=sum(reply.prompt_tokens or 0 for reply in replies),
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        output_tokens=output_tokens,
        requests_per_second=len(replies) / trial.seconds if replies else 0,
        output_tokens_per_second=output_tokens / trial.seconds if replies else 0,
        latency_seconds={name: spread(values) for name, values in latencies(replies).items()},
        errors=_by_kind(trial.failures),
    )


def _by_kind(failures: Sequence[RequestError]) -> list[Failures]:
    kinds = defaultdict(list)
    for failure in failures:
        kinds[f"http_{failure.kind}" if isinstance(failure.kind, int) else failure.kind].append(
            failure
        )
    return [
        Failures(kind=kind, count=len(alike), example=str(alike[0]), advice=alike[0].advice)
        for kind, alike in sorted(kinds.items(), key=lambda item: -len(item[1]))
    ]
