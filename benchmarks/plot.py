"""Draws each model's workloads as bars, with the spread over the rounds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.programs import INSTEP
from benchmarks.results import Result

_OWN_COLOUR, _PEER_COLOUR = "#1f6fb4", "#a6adb4"


def plot(models: Mapping[str, Sequence[Result]], path: Path) -> None:
    columns = max(map(len, models.values()))
    figure = Figure(figsize=(3.4 * columns, 2.1 * len(models)), layout="constrained")
    rows = figure.subfigures(len(models), squeeze=False)[:, 0]
    for row, (model, results) in zip(rows, models.items(), strict=True):
        row.suptitle(model, x=0.01, ha="left", fontweight="bold", parse_math=False)
        for column, result in enumerate(results, 1):
            axes = row.add_subplot(1, columns, column)
            for place, (server, speed) in enumerate(result.figures.items()):
                colour = _OWN_COLOUR if server.startswith(INSTEP) else _PEER_COLOUR
                spread = [[speed.median - speed.lowest], [speed.highest - speed.median]]
                axes.barh(place, speed.median, xerr=spread, color=colour, capsize=3)
                axes.text(speed.highest, place, f"  {speed.median:,.1f}", va="center")
            axes.set_yticks(range(len(result.figures)), list(result.figures))
            axes.set_xlim(0, 1.3 * max(speed.highest for speed in result.figures.values()))
            axes.set_title(result.workload + (f": {result.ratio:.2f}×" if result.ratio else ""))
            axes.set_xlabel("Tokens a second")
            axes.invert_yaxis()
            axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
