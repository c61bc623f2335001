"""Tokenizes a long text in overlapping windows, and gives the ids that one pass would.

`tokenizers` needs up to 400 bytes for each byte of text, and holds the GIL while it hands over a
result. Windows bound both.

Only the edges of a window can differ from one pass. So the next window starts at a word of this
one, and takes over at a later word, from which the two agree for a stretch. Words are tokenized
independently, and are found from left to right. If the text is not split into words, any token
serves for BPE, whose result is the one sequence in which each pair of neighbours would also be
the result alone. A window with no such seam grows instead.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import tokenizers

LONG_TEXT = 128 * 1024
"""Characters. A shorter text is better tokenized in one pass."""

_WINDOW = 64 * 1024
_MARGIN = 512  # Far longer than a token.
_GROWTH = 4
_FEWEST_AGREED_WORDS = 3


@dataclass(frozen=True)
class _Window:
    start: int
    end: int
    encoding: tokenizers.Encoding
    unsplit: bool
    """Whether the text can be cut after any token."""

    # Each of these holds the GIL while it is made, and a last window may need only the ids.
    @cached_property
    def ids(self) -> list[int]:
        return list(self.encoding.ids)

    @cached_property
    def starts(self) -> list[int]:
        """The character of the whole text at which each token starts."""
        return [self.start + at for at, _ in self.encoding.offsets]

    @cached_property
    def words(self) -> list[int | None] | None:
        return None if self.unsplit else list(self.encoding.word_ids)

    def begins_word(self, index: int) -> bool:
        if not 0 < index < len(self.ids):
            return False
        if self.starts[index] == self.starts[index - 1]:  # They are bytes of one character.
            return False
        return self.words is None or self.words[index] != self.words[index - 1]

    def word_before(self, character: int, lowest: int) -> int | None:
        """The first token of the last word that starts before `character`."""
        indices = range(bisect_left(self.starts, character) - 1, lowest, -1)
        return next(filter(self.begins_word, indices), None)

    def stretch(self, first: int, count: int) -> list[tuple[int, int, bool]]:
        indices = range(first, min(first + count, len(self.ids)))
        return [(self.ids[at], self.starts[at], self.begins_word(at)) for at in indices]


def encode_in_windows(
    pipeline: tokenizers.Tokenizer, text: str, window: int = _WINDOW
) -> Iterator[tuple[_Window, slice]]:
    """Each window, with those of its tokens that count. Nothing is added around them."""
    probe = pipeline.encode("a b,1\nc", add_special_tokens=False)
    unsplit = isinstance(pipeline.model, tokenizers.models.BPE) and len(set(probe.word_ids)) == 1

    def read(start: int, length: int) -> _Window:
        piece = text[start : start + length]
        [found] = pipeline.encode_batch([piece], add_special_tokens=False)
        return _Window(start, start + len(piece), found, unsplit)

    current, first = read(0, window), 0
    while current.end < len(text):
        handover = current.word_before(current.end - 2 * _MARGIN, first)
        seam = handover and current.word_before(current.starts[handover] - _MARGIN, first)
        if handover and seam:
            following = read(current.starts[seam], window)
            taken = bisect_left(following.starts, current.starts[handover])
            count = bisect_left(current.starts, current.end - _MARGIN) - handover
            agreed = current.stretch(handover, count)
            words = sum(begins for _, _, begins in agreed)
            if words >= _FEWEST_AGREED_WORDS and agreed == following.stretch(taken, count):
                yield current, slice(first, handover)
                current, first = following, taken
                continue
        current = read(current.start, _GROWTH * (current.end - current.start))
    yield current, slice(first, None)


def encode_long(pipeline: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    ids: list[int] = []
    for found, own in encode_in_windows(pipeline, text):
        ids += found.ids[own]
    if add_special_tokens:
        framed = pipeline.encode("a")
        body = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        ids[:0] = framed.ids[: body[0]]
        ids += framed.ids[body[-1] + 1 :]
    return ids


def encode_long_with_starts(
    pipeline: tokenizers.Tokenizer, text: str
) -> tuple[list[int], list[int]]:
    ids: list[int] = []
    starts: list[int] = []
    for found, own in encode_in_windows(pipeline, text):
        ids += found.ids[own]
        starts += found.starts[own]
    return ids, starts
