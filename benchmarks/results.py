"""Turns samples into medians, spreads and ratios."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.machine import Machine
from benchmarks.programs import INSTEP, PEERS
from benchmarks.roofline import Shape, limit
from benchmarks.rounds import Sample, best_settings
from benchmarks.workloads import ALL_WORKLOADS


@dataclass(frozen=True, slots=True, kw_only=True)
class Figure:
    """One server at its best settings for one workload. Speeds are tokens a second."""

    settings: str
    rounds: int
    median: float
    lowest: float
    highest: float
    tokens_per_step: float
    first_token_seconds: float
    seconds_per_token: float | None
    p99_gap_seconds: float | None
    cost: float | None
    startup_seconds: float
    resident_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    workload: str
    title: str
    figures: dict[str, Figure]
    ratio: float | None
    """instep's median over the best peer's, if both ran."""
    limit: float | None
    """The speed that the machine allows with instep's weights."""


def summarize(
    samples: Sequence[Sample], shape: Shape | None = None, machine: Machine | None = None
) -> list[Result]:
    """One result for each workload that has run. A server that has not run it is left out."""
    results = []
    for workload in ALL_WORKLOADS:
        servers = dict.fromkeys(s.server for s in samples if s.workload == workload.name)
        figures = {server: _figure(samples, server, workload.name) for server in servers}
        peers = [figures[peer].median for peer in PEERS if peer in figures]
        ratio = figures[INSTEP].median / max(peers) if INSTEP in figures and peers else None
        if figures:
            results.append(
                Result(
                    workload=workload.name,
                    title=workload.title,
                    figures=figures,
                    ratio=ratio,
                    limit=limit(workload, shape, machine) if shape and machine else None,
                )
            )
    return results


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _figure(samples: Sequence[Sample], server: str, workload: str) -> Figure:
    settings = best_settings(samples, server, workload)
    kept = [
        s for s in samples if (s.server, s.settings, s.workload) == (server, settings, workload)
    ]
    measured = [sample.measurement for sample in kept]
    speeds = [m.tokens_per_second for m in measured]
    return Figure(
        settings=settings,
        rounds=len(kept),
        median=statistics.median(speeds),
        lowest=min(speeds),
        highest=max(speeds),
        tokens_per_step=statistics.median(m.tokens_per_step for m in measured),
        first_token_seconds=statistics.median(m.median_first_token_seconds for m in measured),
        seconds_per_token=_median(m.seconds_per_token for m in measured),
        p99_gap_seconds=_median(m.p99_gap_seconds for m in measured),
        cost=_median(m.cost for m in measured),
        startup_seconds=statistics.median(sample.startup_seconds for sample in kept),
        resident_bytes=max(sample.resident_bytes for sample in kept),
    )
