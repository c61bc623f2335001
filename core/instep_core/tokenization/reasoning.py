"""Counts an answer's reasoning tokens, for usage in a router and for budgets in a worker."""

from typing import Literal, NamedTuple

from instep_core.sampling import ReasoningMarkers
from instep_core.tokenization.tokenizer import Tokenizer


class ReasoningState(NamedTuple):
    """Where an answer stands after some of its tokens."""

    phase: Literal["outside", "inside", "over"]
    tokens: int = 0
    """Those of the reasoning so far, without its markers and without `held`."""
    held: tuple[bytes, ...] = ()
    """The spellings of the last tokens, which may be the start of the next marker."""

    @property
    def total(self) -> int:
        """The reasoning's tokens, if the answer ends here."""
        return self.tokens + (len(self.held) if self.phase == "inside" else 0)


class ReasoningCounter:
    """A state machine over an answer's tokens.

    It matches bytes, since a marker that is not one token merges with its neighbours.
    """

    def __init__(self, markers: ReasoningMarkers, tokenizer: Tokenizer) -> None:
        self.start = ReasoningState("inside" if markers.opened else "outside")
        self._open = markers.open.encode()
        self._close = markers.close.encode()
        self._reopens = markers.reopens
        self._spell = tokenizer.token_bytes

    def after(self, state: ReasoningState, token: int) -> ReasoningState:
        if state.phase == "over":
            return state
        held = (*state.held, self._spell(token))
        if state.phase == "inside":
            return self._inside(state.tokens, held)
        return self._outside(state.tokens, held)

    def _outside(self, tokens: int, held: tuple[bytes, ...]) -> ReasoningState:
        text = b"".join(held)
        indent = len(text) - len(text.lstrip())
        start = _marker_start(text, self._open) if self._reopens else indent
        if text.startswith(self._open, start):
            return ReasoningState("inside", tokens)
        if not self._open.startswith(rest := text[start:]):
            return ReasoningState("over", tokens)
        return ReasoningState("outside", tokens, (rest,))

    def _inside(self, tokens: int, held: tuple[bytes, ...]) -> ReasoningState:
        text = b"".join(held)
        start = _marker_start(text, self._close)
        if start == len(text):
            return ReasoningState("inside", tokens + len(held))
        closed = text.startswith(self._close, start)
        while len(held[0]) <= start:
            start, tokens, held = start - len(held[0]), tokens + 1, held[1:]
        if closed:  # A token that ends the reasoning and starts the marker counts too.
            return ReasoningState("outside" if self._reopens else "over", tokens + bool(start))
        return ReasoningState("inside", tokens, held)


def _marker_start(text: bytes, marker: bytes) -> int:
    """Where the marker, or a start of it at the very end, begins. Otherwise the text's length."""
    at = text.find(marker[:1])
    while at >= 0 and not marker.startswith(text[at : at + len(marker)]):
        at = text.find(marker[:1], at + 1)
    return len(text) if at < 0 else at
