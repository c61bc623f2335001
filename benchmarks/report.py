"""Prints saved runs as Markdown tables, and draws them.

Usage: python -m benchmarks.report RESULTS.json... [--plot FILE]
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.programs import INSTEP, INSTEP_DRAFTING, LLAMA_CPP, LLAMA_CPP_DRAFTING
from benchmarks.record import Record, load
from benchmarks.results import Figure, Result, summarize
from instep._bench.errors import BenchmarkError

Perplexities = Mapping[str, Mapping[str, float | str]]


def report(records: Sequence[Record], picture: Path | None) -> None:
    models = {}
    for record in records:
        if not (results := summarize(record.samples, record.shape, record.machine)):
            raise BenchmarkError(f"The run of {record.model} has no samples.")
        name = Path(record.model).name
        while name in models:
            name += ", again"
        models[name] = results
        served = "".join(f"- {server}: {weights}\n" for server, weights in record.weights.items())
        tables = markdown(results, record.perplexities)
        print(f"## {name}\n\n{record.machine}.\n\n{served}\n{tables}\n")
    if picture:
        from benchmarks.plot import plot

        plot(models, picture)


def markdown(results: Sequence[Result], perplexities: Perplexities | None = None) -> str:
    servers = list(dict.fromkeys(server for result in results for server in result.figures))
    speeds = [
        [
            result.title,
            *(_speed(result.figures.get(server)) for server in servers),
            "" if result.ratio is None else f"{result.ratio:.2f}×",
            *_limit_and_share(result),
        ]
        for result in results
    ]
    scores = {server: _scores(server, results, perplexities or {}) for server in servers}
    if any(scores.values()):
        speeds.append(["Perplexity", *map(_perplexity, scores.values()), "", "", ""])
    reasons = [
        f"No perplexity for {server}: {score}"
        for server, own in scores.items()
        for score in own
        if isinstance(score, str)
    ]
    costs = [
        [
            result.workload,
            server,
            f"`{figure.settings}`",
            str(figure.rounds),
            f"{figure.startup_seconds:.1f} s",
            f"{figure.resident_bytes / 2**20:,.0f} MiB",
        ]
        for result in results
        for server, figure in result.figures.items()
    ]
    return "\n\n".join(
        [
            "Tokens a second: median (lowest–highest). Prefill counts the prompt's tokens.",
            table(["Workload", *servers, "Over the best peer", "Limit", "instep's share"], speeds),
            *reasons,
            *_drafting_tables(results),
            _latency_table(results),
            table(
                ["Workload", "Server", "Settings", "Rounds", "Start to first token", "Memory"],
                costs,
            ),
        ]
    )


def _speed(figure: Figure | None) -> str:
    return f"{figure.median:.1f} ({figure.lowest:.1f}–{figure.highest:.1f})" if figure else ""


def _limit_and_share(result: Result) -> list[str]:
    if result.limit is None:
        return ["", ""]
    own = result.figures.get(INSTEP)
    return [f"{result.limit:,.1f}", f"{own.median / result.limit:.0%}" if own else ""]


def _scores(
    server: str, results: Sequence[Result], perplexities: Perplexities
) -> list[float | str]:
    """At the settings whose speeds are in the table."""
    shown = {result.figures[server].settings for result in results if server in result.figures}
    own = perplexities.get(server, {})
    return list(dict.fromkeys(score for settings, score in own.items() if settings in shown))


def _perplexity(scores: Sequence[float | str]) -> str:
    figures = sorted(score for score in scores if not isinstance(score, str))
    return "–".join(dict.fromkeys(f"{figure:.3f}" for figure in figures[:1] + figures[-1:]))


def _latency_table(results: Sequence[Result]) -> str:
    rows = [
        [
            result.workload,
            server,
            *(
                "" if seconds is None else f"{1000 * seconds:,.1f} ms"
                for seconds in (
                    figure.first_token_seconds,
                    figure.seconds_per_token,
                    figure.p99_gap_seconds,
                )
            ),
            "" if figure.cost is None else f"{figure.cost:+.1%}",
        ]
        for result in results
        for server, figure in result.figures.items()
    ]
    header = ["Workload", "Server", "First token", "Later token", "Gap, p99", "Time over greedy"]
    return table(header, rows)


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
    return [table(header, rows)] if rows else []


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    try:
        report([load(path) for path in arguments.results], arguments.plot)
    except (BenchmarkError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
