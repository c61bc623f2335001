"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Mapping, Sequence, Set
from functools import lru_cache

from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.outputs.stops import StopMatcher

_LONGEST_PARTIAL_CHARACTER = 3  # bytes
# Decoded text never holds a surrogate, so one can stand for a skipped token in a stop string.
_SURROGATES = range(0xD800, 0xE000)


@lru_cache(maxsize=16)  # All choices of a request ask the same, and there may be thousands.
def named_specials(tokenizer: Tokenizer, stop: tuple[str, ...]) -> Mapping[str, int]:
    """The special tokens that are spelled in the stop strings, longest first."""
    joined = "\0".join(stop)
    named = [text for text in tokenizer.special_tokens if text in joined] if stop else []
    return {text: tokenizer.special_tokens[text] for text in sorted(named, key=len, reverse=True)}


class Detokenizer:
    """An incremental detokenizer that also matches stop strings.

    Holds back what may still change: part of a character, or the start of a stop string.

    The pieces join to the whole text, cut where the earliest stop string starts, however that
    text was split into tokens. `prompt` is the tokens that the text continues. Special tokens
    are skipped, except those in `shown`. A stop string that spells one still matches it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        stop: Sequence[str] = (),
        prompt: Sequence[int] = (),
        shown: Set[int] = frozenset(),
        include_stop: bool = False,
    ) -> None:
        self._shown = shown
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

        self._placeholders: dict[int, str] = {}
        self._stops = {text: text for text in stop}  # As matched, and as the caller gave it.
        named = named_specials(tokenizer, tuple(stop)).items()
        for (spelling, token), code in zip(named, _SURROGATES, strict=False):
            if token not in shown:
                self._placeholders[token] = chr(code)
                self._stops = {
                    text.replace(spelling, chr(code)): given for text, given in self._stops.items()
                }
        self._stops |= {text: text for text in stop}  # A model may also spell it piece by piece.
        self._hidden = dict.fromkeys(map(ord, self._placeholders.values()))
        self.matcher = StopMatcher(self._stops, include=include_stop)

        tail = b""
        for token in reversed(prompt):
            tail = self._visible_bytes(token) + tail
            if len(tail) >= _LONGEST_PARTIAL_CHARACTER:
                break
        self._decoder.decode(tail)  # The answer may complete the prompt's last character.
        self._strip_space = tokenizer.strips_first_space and not tail

    @property
    def stopped(self) -> bool:
        return self.matcher.found is not None

    @property
    def stop_string(self) -> str | None:
        found = self.matcher.found
        return None if found is None else self._stops[found]

    def push(self, token: int) -> str:
        """The text that is now safe to send."""
        data = self._visible_bytes(token)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._release(self._decoder.decode(data) + self._placeholders.get(token, ""))

    def finish(self) -> str:
        """What was held back. A stop string may turn up in it, so read `stopped` afterwards."""
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _visible_bytes(self, token: int) -> bytes:
        skipped = token in self._tokenizer.special_ids and token not in self._shown
        return b"" if skipped else self._tokenizer.token_bytes(token)

    def _release(self, new_text: str, *, final: bool = False) -> str:
        text = self.matcher.push(new_text, final=final)
        return text.translate(self._hidden) if self._hidden else text
