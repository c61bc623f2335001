"""Ends a suggestion where its block ends, or at a line's end once its time is up."""

import time
from collections.abc import Callable

from instep_core.messages import FinishReason


class LineRule:
    """A `StopRule`, which also notes when its choice's tokens came. Zero turns a limit off."""

    def __init__(
        self, indent: int, milliseconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.began: float | None = None
        self.ended: float | None = None
        self._least_indent = indent
        self._seconds = milliseconds / 1000
        self._clock = clock
        self._indent: int | None = None  # None on the first line, and once a line has text.

    def push(self, text: str) -> str:
        now = self._clock()
        if self.began is None:
            self.began = now
        late = 0 < self._seconds < now - self.began
        for position, character in enumerate(text):
            if character == "\n":
                self._indent = 0
                if late:
                    self.finish_reason = "length"
                    return text[: position + 1]
            elif self._indent is None or character == "\r":
                continue
            elif character in " \t":
                self._indent += 1
            elif self._indent < self._least_indent:
                self.finish_reason = "length"
                return text[:position]
            else:
                self._indent = None
        return text

    def finish(self) -> None:
        self.ended = self._clock()
