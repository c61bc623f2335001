"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Sequence, Set

from instep_core.tokenizer import Tokenizer

_LONGEST_PARTIAL_CHARACTER = 3  # bytes


class TextStream:
    """Holds back what may still change: part of a character, or the start of a stop string.

    The pieces join to the whole text, cut where the earliest stop string starts, however that
    text was split into tokens. `prompt` is the tokens that the text continues. Special tokens
    are skipped, except those in `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        stop: Sequence[str] = (),
        prompt: Sequence[int] = (),
        shown: Set[int] = frozenset(),
    ) -> None:
        self.stop_string: str | None = None
        self._shown = shown
        self._tokenizer = tokenizer
        self._stop = tuple(text for text in stop if text)
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

        tail = b""
        for token in reversed(prompt):
            tail = self._visible_bytes(token) + tail
            if len(tail) >= _LONGEST_PARTIAL_CHARACTER:
                break
        self._decoder.decode(tail)  # The answer may complete the prompt's last character.
        self._strip_space = tokenizer.strips_first_space and not tail

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> str:
        """The text that is now safe to send."""
        if self.stopped:
            return ""
        data = self._visible_bytes(token)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._release(self._decoder.decode(data), final=False)

    def finish(self) -> str:
        """What was held back. A stop string may turn up in it, so read `stopped` afterwards."""
        if self.stopped:
            return ""
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _visible_bytes(self, token: int) -> bytes:
        skipped = token in self._tokenizer.special_ids and token not in self._shown
        return b"" if skipped else self._tokenizer.token_bytes(token)

    def _release(self, new_text: str, *, final: bool) -> str:
        if not self._stop:
            return new_text
        text, self._held = self._held + new_text, ""
        for start in range(len(text)):
            if text.startswith(self._stop, start):
                matches = (stop for stop in self._stop if text.startswith(stop, start))
                self.stop_string = min(matches, key=len)
                return text[:start]
            rest = text[start:]
            if not final and any(stop.startswith(rest) for stop in self._stop):
                self._held = rest
                return text[:start]
        return text
