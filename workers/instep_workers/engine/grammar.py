"""Token masks from llguidance grammars."""

import re
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from instep_core.errors import InvalidRequestError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_workers.engine.masks import shared_length, token_mask

_MASKS_KEPT = 16
_GRAMMARS_KEPT = 8
_LONGEST_REASON = 300
_TOKEN_IDS = re.compile(r"<\[([^\]<]*)\]>")


class GrammarConstraint:
    """One job's token masks. Each depends only on the grammar and the answer so far."""

    def __init__(
        self, start: LLMatcher, end_tokens: frozenset[int], vocab_size: int, *, rolls_back: bool
    ) -> None:
        self._start, self._rolls_back = start, rolls_back
        self._matcher = start.deep_copy()
        self._consumed: list[int] = []
        self._masks: dict[int, NDArray[np.int32]] = {}  # by the length of a prefix of `_consumed`
        self._end_tokens = end_tokens
        self._words = -(-vocab_size // 32)
        self._only_ends = token_mask(end_tokens, vocab_size)

    def allowed_after(self, answer: list[int]) -> NDArray[np.int32]:
        shared = shared_length(self._consumed, answer)
        if shared == len(answer) and shared in self._masks:
            return self._masks[shared]
        self._go_back_to(shared)
        for token in answer[shared:]:
            if token in self._end_tokens or not self._matcher.try_consume_tokens([token]):
                # Past an ignored end token, or past a forbidden draft, whose row nobody reads.
                self._raise_failure()
                return self._only_ends
            self._consumed.append(token)

        mask = np.zeros(self._words, np.int32)  # Padding rows of the model stay forbidden.
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]
        self._raise_failure()
        mask[: len(bits)] = bits
        if (mask & self._only_ends).any():
            mask |= self._only_ends
        self._masks[len(answer)] = mask
        if len(self._masks) > _MASKS_KEPT:
            del self._masks[min(self._masks)]
        return mask

    def _go_back_to(self, length: int) -> None:
        surplus = len(self._consumed) - length
        if not surplus:
            return
        del self._consumed[length:]
        self._masks = {at: mask for at, mask in self._masks.items() if at <= length}
        # Some features of Lark cannot be undone.
        if not (self._rolls_back and self._matcher.rollback(surplus)):
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._consumed)

    def _raise_failure(self) -> None:
        if self._matcher.is_error():
            error = _unusable(self._matcher)
            # The engine may ask again, alone, after a step with several jobs failed.
            self._matcher, self._consumed, self._masks = self._start.deep_copy(), [], {}
            raise error


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and caches the latest. Not thread-safe.

    Indexing the vocabulary holds the GIL, so build it before streams run.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._vocabulary: LLTokenizer | None = None
        self._special_ids = frozenset(map(str, tokenizer.special_ids))
        if any(token < min(tokenizer.size, vocab_size) for token in tokenizer.end_token_ids):
            source = _Vocabulary(tokenizer, vocab_size)
            self._vocabulary = LLTokenizer(TokenizerWrapper(source), eos_token=source.end_tokens)
        self._start_of = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def constraint(self, grammar: str) -> GrammarConstraint:
        """Raises InvalidRequestError for a grammar that cannot be used with this model."""
        start, end_tokens = self._start_of(grammar)
        # llguidance miscounts the bytes to undo for an ordinary token that is named by its id.
        rolls_back = self._special_ids.issuperset(_TOKEN_IDS.findall(grammar))
        constraint = GrammarConstraint(start, end_tokens, self._vocab_size, rolls_back=rolls_back)
        constraint.allowed_after([])  # The first mask is kept, and is often the slowest.
        return constraint

    def _compile(self, grammar: str) -> tuple[LLMatcher, frozenset[int]]:
        if self._vocabulary is None:
            raise InvalidRequestError(
                "This model has no end token, so it cannot end a structured answer. "
                "Set eos_token_id in its generation_config.json."
            )
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise _unusable(matcher)
        return matcher, frozenset(self._vocabulary.eos_tokens)


class _Vocabulary:
    """A tokenizer in the shape that llguidance's wrapper reads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        size = min(tokenizer.size, vocab_size)
        self.end_tokens = sorted(token for token in tokenizer.end_token_ids if token < size)
        self.eos_token_id = self.end_tokens[0]
        self.bos_token_id = None
        self.tokens = list(map(tokenizer.token_bytes, range(size)))
        self._special = {token for token in tokenizer.special_ids if token < size}
        self._special.update(self.end_tokens)
        self.special_token_ids = sorted(self._special)
        self._tokenizer = tokenizer
        self._bytes = {
            data[0]: token
            for token, data in enumerate(self.tokens)
            if len(data) == 1 and token not in self._special
        }
        # Text that follows this is in the middle, where SentencePiece adds no space.
        self._lead = "\x02" if tokenizer.strips_first_space else ""
        self._lead_length = len(tokenizer.encode(self._lead, add_special_tokens=False))

    def __call__(self, data: bytes) -> list[int]:
        """The usual tokens for text that a grammar forces. They spell exactly that text."""
        text = self._lead + data.decode(errors="replace")
        tokens = self._tokenizer.encode(text, add_special_tokens=False)[self._lead_length :]
        usable = all(token < len(self.tokens) and token not in self._special for token in tokens)
        if usable and b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return [self._bytes[byte] for byte in data]


def _unusable(matcher: LLMatcher) -> InvalidRequestError:
    reason = " ".join(matcher.get_error().split())[:_LONGEST_REASON].rstrip(".")
    return InvalidRequestError(
        f"The requested structure cannot be enforced: {reason}. Correct or simplify it."
    )
