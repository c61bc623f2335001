"""Finds, while serving, the weight prefetch strategy that is fastest on this processor.

One strategy can take twice as long as another, and their order changes from one generation of
processors to the next. All give the same bits.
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
# For a rival that doubles a step's time, so that trying it costs a thousandth.
_LONGEST_REST_STEPS = 1000
# A few losses may be bad luck, so each one lets a rest be only this many times longer.
_REST_GROWTH = 8


class Tuner(Generic[Strategy]):
    """An online A/B test of strategies, by step time.

    Now and then a rival gets one step, and wins if that is shorter than the step before.

    The choice follows the count of wins, so neither a machine's drift nor one disturbed step can
    mislead it. A rival that wins is tried again at once. One that loses twice running rests, for a
    time in proportion to the smaller loss.
    """

    def __init__(self, strategies: Sequence[Strategy]) -> None:
        self._best, *rivals = strategies
        self._leads = dict.fromkeys(rivals, 0)
        """Each rival's wins less its losses, with the next to be tried first."""
        self._losses = dict.fromkeys(strategies, 0.0)
        """What each one's last trial added to a step's time, as a share of it."""
        self._rests_until = dict.fromkeys(strategies, 0.0)
        self._rival: Strategy | None = None
        self._last_trial_won = False
        self._steps = 0
        self._trials = 0
        self._steps_since_trial = 0
        self._rows = 0
        self._seconds = 0.0

    def choose(self, rows: int) -> Strategy:
        """Only steps of equal `rows` are compared."""
        is_urgent = self._trials < _EARLY_TRIALS or self._last_trial_won
        wait = 1 if is_urgent else _STEPS_BETWEEN_TRIALS
        is_due = self._steps_since_trial >= wait and rows == self._rows
        self._rows = rows
        rested = (rival for rival in self._leads if self._rests_until[rival] <= self._steps)
        self._rival = next(rested, None) if is_due else None
        return self._best if self._rival is None else self._rival

    def record(self, seconds: float) -> None:
        """Follows the step that was last chosen for."""
        self._steps += 1
        if (rival := self._rival) is None:
            self._steps_since_trial += 1
            self._seconds = seconds
            return
        self._trials += 1
        self._steps_since_trial = 0
        loss = seconds / self._seconds - 1
        self._last_trial_won = loss < 0
        lead = self._leads.pop(rival) + (1 if loss < 0 else -1)
        rest = min(_LONGEST_REST_STEPS * min(loss, self._losses[rival], 1), _REST_GROWTH**-lead)
        self._losses[rival], self._rests_until[rival] = loss, self._steps + rest
        if loss >= 0:
            self._leads[rival] = max(lead, -_WINS_TO_LEAD)
        elif lead < _WINS_TO_LEAD:
            self._leads = {rival: lead} | self._leads
        else:
            # What lost to the old best would lose to the new one too, so only wins are forgotten.
            self._leads = {way: min(lead, 0) for way, lead in self._leads.items()} | {self._best: 0}
            self._best = rival


class PrefetchTuners:
    """A tuner for each size of step, since what suits a single row may not suit several."""

    def __init__(self) -> None:
        usual = [Fetching.dense, Fetching.interleaved, Fetching.once]
        self._tuners = [Tuner([*usual, Fetching.sparse]), *(Tuner(usual) for _ in range(_FEW_ROWS))]

    def for_step(self, rows: int) -> Tuner[Fetching]:
        return self._tuners[min(rows - 1, _FEW_ROWS)]
