"""Finds, while serving, the weight prefetch strategy that is fastest on this processor.

The strategies differ by up to a quarter of the memory bandwidth, and their order changes from one
generation of processors to the next. All give the same bits.
"""

from collections.abc import Sequence
from typing import Generic, TypeVar

from instep_kernels.cpu._native import Fetching

Strategy = TypeVar("Strategy")

# No instruction set has a taller tile. With more rows, only experts and the last matrix may still
# read weights once.
_FEW_ROWS = 8
_WINS_TO_LEAD = 4
_EARLY_TRIALS = 24
_STEPS_BETWEEN_TRIALS = 64


class Tuner(Generic[Strategy]):
    """An online A/B test of strategies, by step time.

    Now and then a rival gets one step, and wins if that is shorter than the step before.

    Only wins are counted, so neither a machine's drift nor one disturbed step can mislead it.
    """

    def __init__(self, strategies: Sequence[Strategy]) -> None:
        self._best, *rivals = strategies
        self._leads = dict.fromkeys(rivals, 0)
        """Each rival's wins less its losses, with the next to be tried first."""
        self._rival: Strategy | None = None
        self._trials = 0
        self._steps_since_trial = 0
        self._rows = 0
        self._seconds = 0.0

    def choose(self, rows: int) -> Strategy:
        """Only steps of equal `rows` are compared."""
        wait = 1 if self._trials < _EARLY_TRIALS else _STEPS_BETWEEN_TRIALS
        is_due = self._steps_since_trial >= wait and rows == self._rows
        self._rows = rows
        self._rival = next(iter(self._leads)) if is_due else None
        return self._best if self._rival is None else self._rival

    def record(self, seconds: float) -> None:
        """Follows the step that was last chosen for."""
        if (rival := self._rival) is None:
            self._steps_since_trial += 1
            self._seconds = seconds
            return
        self._trials += 1
        self._steps_since_trial = 0
        lead = self._leads.pop(rival) + (1 if seconds < self._seconds else -1)
        if lead < _WINS_TO_LEAD:
            self._leads[rival] = max(lead, -_WINS_TO_LEAD)
        else:
            self._leads = dict.fromkeys([*self._leads, self._best], 0)
            self._best = rival


class PrefetchTuners:
    """A tuner for each size of step, since what suits a single row may not suit several."""

    def __init__(self) -> None:
        self._tuners = [
            Tuner([Fetching.once, Fetching.dense, Fetching.sparse]),
            *(Tuner([Fetching.once, Fetching.dense]) for _ in range(_FEW_ROWS)),
        ]

    def for_step(self, rows: int) -> Tuner[Fetching]:
        return self._tuners[min(rows - 1, _FEW_ROWS)]
