"""Tokenizes many texts at once, for embedders and rerankers."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tokenizers

from instep_core.tokenization.long_text import LONG_TEXT, encode_long
from instep_core.tokenization.tokenizer import Tokenizer


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text, or around and between a pair."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    second_type_lead: int | None = None
    """How many tokens before the second text type 1 begins. None if there is one type."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class TextEncoder:
    """Reads spellings of special tokens as text, except where `trusted` has marked them."""

    def __init__(self, tokenizer: Tokenizer, *, lower_case: bool, template: str = "") -> None:
        markers = tokenizer.markers(template)
        self._literal = literal = tokenizer.prepare_literal(markers)
        self._pipeline = literal.pipeline
        longest_first = sorted(markers, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._lower = tokenizers.normalizers.Lowercase() if lower_case else None
        self._replacements = {alias: [real] for alias, real in literal.real_ids.items()}
        if isinstance(self._pipeline.model, tokenizers.models.Unigram):
            # Its vocabulary holds the special tokens too, so the model itself would match them.
            unknown = markers.get(tokenizer.named_tokens.get("unk_token", ""))
            for text, token in markers.items():
                if token != unknown:
                    spelled = (self._pipeline.model.tokenize(character) for character in text)
                    self._replacements[token] = [piece.id for pieces in spelled for piece in pieces]
        self.single = self._frame(pair=False)
        self.pair = self._frame(pair=True)

    def trusted(self, text: str) -> str:
        """For text from the model's own files, whose special tokens are meant as such."""
        return self._spellings.sub(lambda found: self._literal.alias_of[found[0]], text)

    def encode_one(self, text: str) -> list[int]:
        return next(self.encode([text]))

    def encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Nothing is added around them. They are read a batch at a time, to bound the memory."""
        batch: list[str] = []
        size = 0
        for text in texts:
            if size + len(text) > LONG_TEXT:
                yield from self._encode_batch(batch)
                batch, size = [], 0
            batch.append(self._lower.normalize_str(text) if self._lower else text)
            size += len(text)
        yield from self._encode_batch(batch)

    def _encode_batch(self, texts: list[str]) -> Iterator[list[int]]:
        if texts and len(texts[0]) > LONG_TEXT:
            encoded = [encode_long(self._pipeline, text, False) for text in texts]
        else:
            found = self._pipeline.encode_batch_fast(texts, add_special_tokens=False)
            encoded = [encoding.ids for encoding in found]
        replacements = self._replacements
        for ids in encoded:
            if replacements.keys().isdisjoint(ids):
                yield ids
            else:
                yield [new for token in ids for new in replacements.get(token, (token,))]

    def _frame(self, *, pair: bool) -> Frame:
        probe = self._pipeline.encode("a", "a" if pair else None)
        gaps: list[list[int]] = [[], [], []]
        gap, second = 0, None
        for at, (token, text) in enumerate(zip(probe.ids, probe.sequence_ids, strict=True)):
            if text is None:
                gaps[gap].append(token)
                continue
            gap = 1 if pair and text == 0 else 2
            if text == 1 and second is None:
                second = at
        before, between, after = map(tuple, gaps)
        if second is None or 1 not in probe.type_ids:
            return Frame(before, between, after)
        return Frame(before, between, after, second - probe.type_ids.index(1))
