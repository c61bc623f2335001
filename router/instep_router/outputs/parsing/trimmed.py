"""Collects text without the white space that only leads up to a marker."""


class TrimmedText:
    """Its last white space is held back until more text follows."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._held = ""
        self._gap: str | None = None  # None until there is text.

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._pieces += [self._gap or "", self._held, body]
            self._gap = self._held = ""
        self._held += text[len(body) :]

    def interrupt(self) -> None:
        """What is held back now counts only if there is text on both sides of it."""
        if self._gap is not None:
            self._gap += self._held
        self._held = ""

    def release(self) -> None:
        self._pieces.append(self._held)
        self._held = ""

    def read(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text
