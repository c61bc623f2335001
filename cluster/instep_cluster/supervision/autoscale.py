"""Decides how many workers there should be, from their loads. It has no clock of its own."""

from collections.abc import Sequence
from statistics import fmean

from instep_core.messages import Load

HIGH_QUEUE_SECONDS = 1.0
HIGH_CACHE = 0.9
# A queue that falls below this share of its earlier wait is being cleared.
CLEARING = 0.9
GROW_AFTER = 10.0
SHRINK_AFTER = 120.0
# The workers that stay must be left this far below what made the cluster grow.
HEADROOM = 0.6


class Autoscaler:
    """The scaling policy: grow under steady overload, shrink once fewer workers would do."""

    def __init__(self, fewest: int, most: int) -> None:
        self._fewest = fewest
        self._most = most
        self._capacity: float | None = None
        """The tokens a second that one worker computed when last under pressure."""
        self._period: tuple[str, int] | None = None
        """The pressure and the number of workers, both unchanged from `_since` on."""
        self._since = 0.0
        self._tokens = 0
        """What the workers had computed at `_since`."""
        self._queue = 0.0
        """The mean queueing time at `_since`."""

    def decide(self, now: float, workers: Sequence[Load | None]) -> int:
        """Call it every few seconds, with None for each worker that is starting."""
        count, loads = len(workers), [load for load in workers if load]
        tokens = sum(load.computed_tokens_total for load in loads)
        # A worker that is on its way changes everything that could be measured now.
        pressure = _pressure(loads) if loads and len(loads) == count else "unknown"
        queue = _queue(loads) if loads else 0.0
        if (pressure, count) != self._period:
            self._period, self._since, self._tokens, self._queue = (
                (pressure, count),
                now,
                tokens,
                queue,
            )
        lasted = now - self._since
        if not (
            (pressure == "high" and lasted >= GROW_AFTER)
            or (pressure == "low" and lasted >= SHRINK_AFTER)
        ):
            return count
        throughput = (tokens - self._tokens) / lasted
        self._period = None
        if pressure == "high":
            if queue < CLEARING * self._queue:
                return count  # These workers are enough: they are catching up.
            if queue > HIGH_QUEUE_SECONDS:
                self._capacity = throughput / count
            return min(count + max(1, count // 2), self._most)
        # Short queues alone say nothing: they are what the last worker was added for.
        if self._capacity is not None and throughput > HEADROOM * self._capacity * (count - 1):
            return count
        return max(count - 1, self._fewest)


def _queue(loads: Sequence[Load]) -> float:
    return fmean(load.queue_seconds for load in loads)


def _pressure(loads: Sequence[Load]) -> str:
    queue = _queue(loads)
    cache = fmean(load.pages_in_use / max(load.pages_total, 1) for load in loads)
    if queue > HIGH_QUEUE_SECONDS or cache > HIGH_CACHE:
        return "high"
    fits_in_fewer = cache * len(loads) <= HEADROOM * HIGH_CACHE * (len(loads) - 1)
    return "low" if fits_in_fewer and queue < HIGH_QUEUE_SECONDS / 2 else "medium"
