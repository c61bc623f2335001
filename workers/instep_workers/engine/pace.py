"""How long a step may be when several tenants wait for it."""

import math
from collections.abc import Callable

import numpy as np

# By what part of its own time other tenants may lengthen a tenant's step. An even split of the
# worker's time doubles it. A tenant without a backlog gets more, which makes up for the wait until
# its first step.
FAVOURED, EVEN, YIELDING = 0.5, 1.0, 2.0
# For this long after tenants last met, a step takes at most `_LONGEST_STEP` times the shortest
# one, since a tenant that comes back waits for its end.
_MEMORY_SECONDS = 60.0
_LONGEST_STEP = 8
# A step that was measured stands for those down to this many times smaller.
_NEAR = 4
# The weight of a new measurement. A step may be slow by chance, but is never fast by chance.
_FOLLOW_UP, _FOLLOW_DOWN = 0.1, 0.5


class Pace:
    """Measures the time of steps by their rows, and turns shares of time into rows."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._measured: dict[int, tuple[float, float]] = {}
        """Moving averages of rows and of seconds, for each power of two."""
        self._last_met = -math.inf

    def record(self, rows: int, seconds: float) -> None:
        if rows and seconds > 0:
            old_rows, old_seconds = self._measured.get(rows.bit_length(), (rows, seconds))
            gain = _FOLLOW_UP if seconds > old_seconds else _FOLLOW_DOWN
            self._measured[rows.bit_length()] = (
                old_rows + gain * (rows - old_rows),
                old_seconds + gain * (seconds - old_seconds),
            )

    def step_rows(self, size: int, tenants: int) -> int:
        """The size of the next step, which has work from so many tenants."""
        if tenants > 1:
            self._last_met = self._clock()
        if self._clock() - self._last_met > _MEMORY_SECONDS or not self._measured:
            return size
        rows, seconds = self._curve()
        return min(size, _rows_within(rows, seconds, seconds[0] * _LONGEST_STEP))

    def rows_beside(self, own: int, weight_ratio: float, slowdown: float = FAVOURED) -> int:
        """How many rows other tenants may add to a step of `own` rows.

        `weight_ratio` is their weight over that of those rows' tenants. They get at least their
        share of the rows, and more where more rows cost little time.
        """
        share = math.ceil(own * weight_ratio)
        if not self._measured:
            return share
        rows, seconds = self._curve()
        if rows[0] > _NEAR * (own + share):
            return share  # Which measures such a step.
        alone = max(float(np.interp(own, rows, seconds)), own * seconds[-1] / rows[-1])
        allowed = alone * (1 + slowdown * max(weight_ratio, 1))
        return max(share, _rows_within(rows, seconds, allowed) - own)

    def _curve(self) -> tuple[list[float], list[float]]:
        """In rising order. A step is taken to cost no more than a larger one did."""
        points = sorted(self._measured.values())
        seconds = [time for _, time in points]
        for index in reversed(range(len(seconds) - 1)):
            seconds[index] = min(seconds[index : index + 2])
        return [rows for rows, _ in points], seconds


def _rows_within(rows: list[float], seconds: list[float], allowed: float) -> int:
    if allowed >= seconds[-1]:
        return int(rows[-1] * allowed / seconds[-1])
    return int(np.interp(allowed, seconds, rows))
