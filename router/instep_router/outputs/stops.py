"""Finds stop strings in text that is still arriving."""

from collections.abc import Iterable


class StopMatcher:
    """An incremental matcher of stop strings.

    The pieces join to the whole text, cut where the earliest stop string starts.
    """

    def __init__(self, stop: Iterable[str]) -> None:
        self.found: str | None = None
        self._stop = tuple(text for text in stop if text)
        self._held = ""

    def push(self, new_text: str, *, final: bool = False) -> str:
        """The text that is now safe to send. The possible start of a stop string is held back."""
        if not self._stop:
            return new_text
        if self.found is not None:
            return ""
        text, self._held = self._held + new_text, ""
        for start in range(len(text)):
            if text.startswith(self._stop, start):
                matches = (stop for stop in self._stop if text.startswith(stop, start))
                self.found = min(matches, key=len)
                return text[:start]
            rest = text[start:]
            if not final and any(stop.startswith(rest) for stop in self._stop):
                self._held = rest
                return text[:start]
        return text
