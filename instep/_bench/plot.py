"""Draws trials. The only module that needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from instep._bench.load import LoadTrial
from instep._bench.report import TITLES
from instep._bench.summary import latencies, summarize


def plot(trials: Sequence[LoadTrial], title: str, path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    speed, *times = figure.subplots(1, 3)
    labels = [str(trial.level) for trial in trials]
    colours = [f"C{index}" for index in range(len(trials))]
    summaries = [summarize(trial) for trial in trials]

    speeds = [summary.output_tokens_per_second for summary in summaries]
    notes = [
        f"{summary.output_tokens_per_second:,.0f}"
        + f", {summary.failed} failed" * (summary.failed > 0)
        for summary in summaries
    ]
    bars = speed.barh(range(len(trials)), speeds, color=colours, tick_label=labels)
    speed.bar_label(bars, notes, padding=3)
    speed.set(title="Throughput", xlabel="Output tokens a second", xmargin=0.3)
    speed.set_xlim(left=0)
    speed.invert_yaxis()

    for axes, name in zip(times, ("first_token", "per_token"), strict=True):
        for trial, label, colour in zip(trials, labels, colours, strict=True):
            if seconds := latencies(trial.replies)[name]:
                axes.ecdf([1000 * value for value in seconds], label=label, color=colour)
        axes.set(title=TITLES[name], xlabel="Milliseconds", ylabel="Requests at or below")
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)
