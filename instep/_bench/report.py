"""A trial's figures, for a person."""

from dataclasses import astuple

from instep._bench.load import LoadTrial
from instep._bench.summary import summarize

TITLES = {
    "first_token": "Time to first token",
    "per_token": "Time per later token",
    "gap": "Gap between chunks",
    "request": "Whole request",
}


def report(trial: LoadTrial) -> str:
    figures = summarize(trial)
    lines = [
        f"{trial.level}: {figures.completed:,} completed and {figures.failed:,} failed "
        f"in {figures.seconds:.1f} s"
    ]
    if count := figures.completed:
        lengths = f"{figures.output_tokens / count:,.0f} out"
        if figures.prompt_tokens:
            cached = figures.cached_tokens / figures.prompt_tokens
            lengths = f"{figures.prompt_tokens / count:,.0f} in ({cached:.0%} cached), {lengths}"
        lines += [
            f"  {figures.output_tokens_per_second:,.1f} output tokens and "
            f"{figures.requests_per_second:,.2f} requests a second",
            f"  Tokens in a request, on average: {lengths}",
            _row("Milliseconds", "mean", "p50", "p90", "p99", "max"),
            *(
                _row(TITLES[name], *(f"{seconds * 1000:,.1f}" for seconds in astuple(spread)))
                for name, spread in figures.latency_seconds.items()
                if spread
            ),
        ]
    for error in figures.errors:
        lines += [f"  {error.count:,} × {error.kind}: {error.example}", f"    {error.advice}"]
    return "\n".join(lines)


def _row(title: str, *cells: str) -> str:
    return f"  {title:<20}" + "".join(f" {cell:>10}" for cell in cells)
