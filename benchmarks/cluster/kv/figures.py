"""What each row of the benchmark is given, and what it returns."""

import statistics
from dataclasses import dataclass

from benchmarks.report import table
from instep._bench.errors import BenchmarkError


@dataclass(frozen=True, slots=True)
class Sizes:
    rounds: int
    moved_tokens: int
    """Of a prompt whose pages come from disk or from a peer."""
    prefix_tokens: int
    """Of a conversation. The other prompts and answers scale with it."""


@dataclass(frozen=True, slots=True)
class Figure:
    """The seconds that some work takes without a feature and with it, in one round."""

    work: str
    without: float
    seconds: float
    proof: str
    """What shows that the feature's path ran."""


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise BenchmarkError(complaint)


def report(figures: list[Figure]) -> str:
    """Medians over the rounds. A ratio is taken within each round."""
    rows = []
    for work in dict.fromkeys(figure.work for figure in figures):
        rounds = [figure for figure in figures if figure.work == work]
        ratios = [figure.without / figure.seconds for figure in rounds]
        rows.append(
            [
                work,
                f"{statistics.median(figure.without for figure in rounds):.3f} s",
                f"{statistics.median(figure.seconds for figure in rounds):.3f} s",
                f"{statistics.median(ratios):.3g}×",
                f"{min(ratios):.3g} to {max(ratios):.3g} in {len(ratios)}",
                rounds[0].proof,
            ]
        )
    return table(["Work", "Without", "With", "As fast", "Rounds", "Proof, first round"], rows)
