"""Finds stop strings in text that is still arriving."""

from collections.abc import Iterable


class StopMatcher:
    """An incremental matcher of stop strings.

    The pieces join to the whole text, cut where the earliest stop string starts. With
    `include`, they are cut where it ends.
    """

    def __init__(self, stop: Iterable[str], *, include: bool = False) -> None:
        self.found: str | None = None
        self.armed = True
        """A stop string counts only if its last character is pushed while this is set."""
        self._include = include
        self._unarmed = 0
        """How many of the held characters were pushed before it was armed."""
        self._stop = tuple(text for text in stop if text)
        self._held = ""

    def push(self, new_text: str, *, final: bool = False) -> str:
        """The text that is now safe to send. The possible start of a stop string is held back."""
        if not self._stop:
            return new_text
        if self.found is not None:
            return ""
        text, self._held = self._held + new_text, ""
        unarmed, self._unarmed = self._unarmed if self.armed else len(text), 0
        for start in range(len(text)):
            if text.startswith(self._stop, start):
                matches = (stop for stop in self._stop if text.startswith(stop, start))
                if counted := [stop for stop in matches if start + len(stop) > unarmed]:
                    self.found = min(counted, key=len)
                    return text[: start + len(self.found) if self._include else start]
            rest = text[start:]
            if not final and any(stop.startswith(rest) for stop in self._stop):
                self._held, self._unarmed = rest, max(unarmed - start, 0)
                return text[:start]
        return text
