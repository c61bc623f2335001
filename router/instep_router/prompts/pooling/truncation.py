"""Fits tokens into a model's length, or refuses them."""

from dataclasses import dataclass

from instep_core.errors import ContextLengthError
from instep_router.types.pooling import Side


@dataclass(frozen=True, slots=True)
class Fit:
    """One request's limit on each text, which includes its `frame` special tokens."""

    limit: int
    frame: int
    side: Side | None

    def text(self, field: str, ids: list[int], lead: int = 0, tail: int = 0) -> list[int]:
        """`lead` and `tail` tokens at the ends, such as a prompt's, are never cut."""
        if (excess := self._excess(field, len(ids), lead + tail + 1)) <= 0:
            return ids
        cut = lead if self.side == "start" else len(ids) - tail - excess
        return ids[:cut] + ids[cut + excess :]

    def pair(self, field: str, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """Cuts the longer, and then both alike, as transformers' `longest_first` does."""
        if self._excess(field, len(first) + len(second), 2, " with the query") <= 0:
            return first, second
        room = self.limit - self.frame
        short = min(len(first), len(second), room // 2)
        sizes = (room - short, short) if len(first) > len(second) else (short, room - short)
        return self.keep(first, sizes[0]), self.keep(second, sizes[1])

    def keep(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self.side == "start" else ids[:count]

    def _excess(self, field: str, count: int, fewest: int, beside: str = "") -> int:
        excess = count + self.frame - self.limit
        if excess > 0 and not (self.side and fewest + self.frame <= self.limit):
            advice = (
                "Truncation would leave none of it beside the special tokens, prompt and query."
                if self.side
                else "Split it, or set truncate to true to have it cut."
            )
            raise ContextLengthError(
                f"{field} comes to {count + self.frame} tokens{beside}; the limit is "
                f"{self.limit}. {advice}",
                field,
            )
        return excess
