"""Bounds the log-probabilities that a router holds for its callers."""

from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from instep_core.errors import OverloadedError
from instep_core.messages import Job
from instep_router.config import MAX_REPLY_LOGPROBS

MAX_UNREAD_LOGPROBS = 6 * MAX_REPLY_LOGPROBS
"""They take 275 MiB."""


class Abandonable(Protocol):
    @property
    def ended(self) -> bool: ...

    def abandon(self, error: Exception) -> None: ...


Holder = TypeVar("Holder", bound=Abandonable)


class UnreadLogprobs(Generic[Holder]):
    """A budget for the logprobs that callers have not read yet.

    It counts what is really held, since most answers are streamed or end long before their limit.
    Past the limit, the unfinished answer that holds the most is ended.
    """

    def __init__(self) -> None:
        self._total = 0
        self._held: dict[Holder, int] = {}

    def check(self, jobs: Iterable[Job]) -> None:
        """A prompt's logprobs are certain to come, so it is refused before they are computed."""
        coming = sum(
            len(job.prompt) * (1 + job.sampling.prompt_alternatives)
            for job in jobs
            if job.sampling.score_prompt
        )
        if self._total + coming > MAX_UNREAD_LOGPROBS:
            raise _overloaded(self._total + coming)

    def add(self, holder: Holder, count: int) -> Holder | None:
        """Returns the holder that was abandoned to make room. `holder` must not have ended."""
        self._held[holder] = self._held.get(holder, 0) + count
        self._total += count
        if self._total > MAX_UNREAD_LOGPROBS:
            unfinished = (other for other in self._held if not other.ended)
            largest = max(unfinished, key=self._held.__getitem__)
            largest.abandon(_overloaded(self._total))
            self.keep(largest, 0)
            return largest
        return None

    def keep(self, holder: Holder, count: int) -> None:
        """Notes that `holder` now holds only `count`."""
        self._total += count - self._held.pop(holder, 0)
        if count:
            self._held[holder] = count


def _overloaded(count: int) -> OverloadedError:
    return OverloadedError(
        f"The server would hold {count} log-probabilities that its callers have not read; the "
        f"limit is {MAX_UNREAD_LOGPROBS}. Try again shortly, or stream the answer."
    )
