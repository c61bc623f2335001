"""Decides how many workers there should be, from their loads. It has no clock of its own."""

from collections.abc import Sequence
from statistics import fmean

from instep_core.messages import Load

PRESSED_QUEUE_SECONDS = 1.0
PRESSED_CACHE = 0.9
CLEARING = 0.9
GROW_AFTER = 10.0
SHRINK_AFTER = 120.0
# The workers that stay must be left this far below what made the cluster grow.
HEADROOM = 0.6


class Autoscaler:
    """Grows under steady pressure, and shrinks only if fewer workers could have borne the calm."""

    def __init__(self, fewest: int, most: int) -> None:
        self._fewest = fewest
        self._most = most
        self._capacity: float | None = None
        """The tokens a second that one worker computed when last under pressure."""
        self._spell: tuple[str, int] | None = None
        """The mood, and the number of workers."""
        self._since = 0.0
        self._tokens = 0
        """What the workers had computed at `_since`, as `_queue` is the wait then."""
        self._queue = 0.0

    def decide(self, now: float, workers: Sequence[Load | None]) -> int:
        """Call it every few seconds, with None for each worker that is starting."""
        count, loads = len(workers), [load for load in workers if load]
        tokens = sum(load.computed_tokens_total for load in loads)
        # A worker that is on its way changes everything that could be measured now.
        mood = _mood(loads) if loads and len(loads) == count else "unknown"
        queue = _queue(loads) if loads else 0.0
        if (mood, count) != self._spell:
            self._spell, self._since, self._tokens, self._queue = (mood, count), now, tokens, queue
        lasted = now - self._since
        if not (
            (mood == "pressed" and lasted >= GROW_AFTER)
            or (mood == "calm" and lasted >= SHRINK_AFTER)
        ):
            return count
        pace = (tokens - self._tokens) / lasted
        self._spell = None
        if mood == "pressed":
            if queue < CLEARING * self._queue:
                return count  # These workers are enough: they are catching up.
            if queue > PRESSED_QUEUE_SECONDS:
                self._capacity = pace / count
            return min(count + max(1, count // 2), self._most)
        # Short queues alone say nothing: they are what the last worker was added for.
        if self._capacity is not None and pace > HEADROOM * self._capacity * (count - 1):
            return count
        return max(count - 1, self._fewest)


def _queue(loads: Sequence[Load]) -> float:
    return fmean(load.queue_seconds for load in loads)


def _mood(loads: Sequence[Load]) -> str:
    queue = _queue(loads)
    cache = fmean(load.pages_in_use / max(load.pages_total, 1) for load in loads)
    if queue > PRESSED_QUEUE_SECONDS or cache > PRESSED_CACHE:
        return "pressed"
    fits_in_fewer = cache * len(loads) <= HEADROOM * PRESSED_CACHE * (len(loads) - 1)
    return "calm" if fits_in_fewer and queue < PRESSED_QUEUE_SECONDS / 2 else "busy"
