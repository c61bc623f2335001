"""How long to wait before replacing a worker."""

FIRST_DELAY = 1.0
LONGEST_DELAY = 30.0
# A worker that lived this long did not die of whatever killed the one before it.
STEADY_SECONDS = 120.0


class Backoff:
    """Exponential backoff between restarts. There is no wait after an isolated death."""

    def __init__(self) -> None:
        self._next = 0.0

    def after_death(self, lifetime: float) -> float:
        delay = 0.0 if lifetime >= STEADY_SECONDS else self._next
        self._next = min(max(2 * delay, FIRST_DELAY), LONGEST_DELAY)
        return delay
