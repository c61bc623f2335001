"""Turns samples into medians, spreads and ratios."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.rounds import Sample, best_settings
from benchmarks.servers import INSTEP, INSTEP_DRAFTING, LLAMA_CPP, LLAMA_CPP_DRAFTING
from benchmarks.workloads import Workload


@dataclass(frozen=True, slots=True, kw_only=True)
class Figure:
    """One server at its best settings for one workload. Speeds are tokens a second."""

    settings: str
    median: float
    lowest: float
    highest: float
    tokens_per_step: float
    startup_seconds: float
    resident_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    workload: str
    title: str
    figures: dict[str, Figure]
    ratio: float | None
    """instep's median over llama.cpp's, if both ran."""


def summarize(samples: Sequence[Sample], workload: Workload) -> Result:
    servers = dict.fromkeys(sample.server for sample in samples)
    figures = {server: _figure(samples, server, workload.name) for server in servers}
    ratio = None
    if INSTEP in figures and LLAMA_CPP in figures:
        ratio = figures[INSTEP].median / figures[LLAMA_CPP].median
    return Result(workload=workload.name, title=workload.title, figures=figures, ratio=ratio)


def _figure(samples: Sequence[Sample], server: str, workload: str) -> Figure:
    settings = best_settings(samples, server, workload)
    kept = [
        s for s in samples if (s.server, s.settings, s.workload) == (server, settings, workload)
    ]
    speeds = [sample.measurement.tokens_per_second for sample in kept]
    return Figure(
        settings=settings,
        median=statistics.median(speeds),
        lowest=min(speeds),
        highest=max(speeds),
        tokens_per_step=statistics.median(sample.measurement.tokens_per_step for sample in kept),
        startup_seconds=statistics.median(sample.startup_seconds for sample in kept),
        resident_bytes=max(sample.resident_bytes for sample in kept),
    )


def markdown(results: Sequence[Result]) -> str:
    speeds = [
        [
            result.title,
            *(f"{f.median:.1f} ({f.lowest:.1f}–{f.highest:.1f})" for f in result.figures.values()),
            "" if result.ratio is None else f"{result.ratio:.2f}×",
        ]
        for result in results
    ]
    costs = [
        [
            result.workload,
            server,
            f"`{figure.settings}`",
            f"{figure.startup_seconds:.1f} s",
            f"{figure.resident_bytes / 2**20:,.0f} MiB",
        ]
        for result in results
        for server, figure in result.figures.items()
    ]
    return "\n\n".join(
        [
            "Tokens a second: median (lowest–highest). Prefill counts the prompt's tokens.",
            _table(["Workload", *results[0].figures, "Ratio"], speeds),
            *_drafting_tables(results),
            _table(["Workload", "Server", "Settings", "Start to first token", "Memory"], costs),
        ]
    )


def _drafting_tables(results: Sequence[Result]) -> list[str]:
    rivals = {INSTEP_DRAFTING: (INSTEP, LLAMA_CPP_DRAFTING), LLAMA_CPP_DRAFTING: (LLAMA_CPP, None)}
    rows = [
        [
            result.workload,
            server,
            f"{figure.tokens_per_step:.2f}",
            *(
                f"{figure.median / result.figures[rival].median:.2f}×"
                if rival and rival in result.figures
                else ""
                for rival in rivals[server]
            ),
        ]
        for result in results
        for server, figure in result.figures.items()
        if server in rivals
    ]
    header = ["Workload", "Server", "Tokens a step", "Over no drafter", "Over llama.cpp, drafting"]
    return [_table(header, rows)] if rows else []


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
