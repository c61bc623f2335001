"""How many tokens a step may compute."""

import math
from collections.abc import Iterable

# Running streams wait for a whole step, so prompts get only what fits in this time.
_SMOOTH_SECONDS = 0.25
# With no streams, new requests and cancellations still wait for the step's end.
_LONGEST_SECONDS = 5.0
# Fewer rows than this spend their time on reading the weights, and say nothing about more rows.
_EFFICIENT_ROWS = 32
# Budget regained for each row computed. Small, since a step that runs out of memory is wasted.
_REGAINED_TOKENS = 1 / 16
# The weight that earlier steps keep in the prefill rate after each new one.
_RATE_MEMORY = 0.9


class StepSize:
    """The token budget of a step, lowered to bound its latency or after running out of memory."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._fitting: float = max_tokens
        """Less than `max_tokens` for a while, after a step ran out of device memory."""
        self._rows_per_second = math.inf
        self._recent_rows = self._recent_seconds = 0.0

    @property
    def prefill_rate(self) -> float:
        """Tokens a second in recent large steps. Zero before the first."""
        return self._recent_rows / self._recent_seconds if self._recent_seconds else 0.0

    def tokens(self, streaming: Iterable[bool]) -> int:
        """`streaming` says of each running sequence whether its caller is reading tokens."""
        if self._rows_per_second * _SMOOTH_SECONDS >= self._fitting:
            return int(self._fitting)
        streams = sum(streaming)
        timely = self._rows_per_second * (_SMOOTH_SECONDS if streams else _LONGEST_SECONDS)
        return int(min(max(timely, streams + _EFFICIENT_ROWS), self._fitting))

    def record(self, rows: int, seconds: float) -> None:
        """Follows each step. Only the last counts, since rows cost more as a prompt grows."""
        self._fitting = min(self._fitting + min(rows * _REGAINED_TOKENS, 1), self._max_tokens)
        if rows >= _EFFICIENT_ROWS:
            self._recent_rows = self._recent_rows * _RATE_MEMORY + rows
            self._recent_seconds = self._recent_seconds * _RATE_MEMORY + seconds
        if rows * _SMOOTH_SECONDS >= self._max_tokens * seconds:
            self._rows_per_second = math.inf
        elif rows >= _EFFICIENT_ROWS:
            self._rows_per_second = rows / seconds

    def halve(self, rows: int) -> bool:
        """Follows a step of `rows` that ran out of memory. False if none can be smaller."""
        failed = min(rows, int(self._fitting))
        self._fitting = max(failed // 2, 1)
        return failed > 1
