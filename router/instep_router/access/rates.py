"""A tenant's limits on requests and on tokens a minute, as one router counts them."""

import asyncio
import math
from dataclasses import dataclass

from instep_core.errors import OverloadedError


class RateLimitError(OverloadedError):
    """The caller's key has reached a limit of its own, however idle the server is."""


@dataclass(slots=True)
class _Bucket:
    """A token bucket that holds a minute's worth, and may go into debt."""

    per_minute: int | None = None
    _spent: float = 0.0
    _updated: float = 0.0

    def resize(self, per_minute: int | None) -> None:
        """A lower limit keeps the part that is spent, since the amount could be hours of debt."""
        if per_minute and self.per_minute and per_minute < self.per_minute:
            self._spent *= per_minute / self.per_minute
        self.per_minute = per_minute

    def spend(self, amount: int) -> None:
        if self.per_minute:
            now = asyncio.get_running_loop().time()
            regained = (now - self._updated) * self.per_minute / 60
            self._spent, self._updated = max(max(self._spent - regained, 0) + amount, 0), now

    def seconds_until_one(self) -> float:
        if not self.per_minute:
            return 0.0
        self.spend(0)
        return max(self._spent + 1 - self.per_minute, 0) * 60 / self.per_minute


class Rates:
    """Any request is taken while something is left, so none is too large ever to be served."""

    def __init__(self) -> None:
        self.requests, self.tokens = _Bucket(), _Bucket()

    def check(self) -> None:
        waits = {
            f"{bucket.per_minute} {unit}": bucket.seconds_until_one()
            for unit, bucket in (("requests", self.requests), ("tokens", self.tokens))
        }
        limit = max(waits, key=waits.__getitem__)
        if waits[limit] > 1e-9:
            raise RateLimitError(
                f"This key has used its {limit} a minute. "
                f"Try again in {math.ceil(waits[limit])} s.",
                waits[limit],
            )
