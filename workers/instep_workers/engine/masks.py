"""Token masks for `min_tokens`, `bad_words` and the thinking budget."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from instep_core.sampling import Sampling, ThinkingBudget
from instep_core.tokenization.reasoning import ReasoningCounter, ReasoningState
from instep_core.tokenization.tokenizer import Tokenizer
from instep_workers.engine.sequence import Constraint, Mask

_STATES_KEPT = 64
_LONGEST_PARTIAL_CHARACTER = 3  # bytes


class TokenRules:
    """One job's forbidden and forced tokens, on top of its grammar.

    Each mask depends only on the answer so far. Where a rule would leave the grammar no token,
    the grammar wins.
    """

    def __init__(
        self, sampling: Sampling, grammar: Constraint | None, tokenizer: Tokenizer, vocab_size: int
    ) -> None:
        self._grammar = grammar
        self._vocab_size = vocab_size
        self._min_tokens = sampling.min_tokens
        self._no_end = self._all_but(sampling.stop_token_ids | tokenizer.end_token_ids)
        lone = [word[0] for word in sampling.bad_words if len(word) == 1]
        self._no_lone_word = self._all_but(lone) if lone else None
        self._words: dict[int, list[list[int]]] = defaultdict(list)
        """The bad words of several tokens, by their last token but one."""
        for word in sampling.bad_words:
            if len(word) > 1:
                self._words[word[-2]].append(list(word))
        budget = sampling.thinking_budget
        self._budget = _Budget(budget, tokenizer) if budget else None

    def allowed_after(self, answer: list[int]) -> Mask | None:
        allowed = self._grammar.allowed_after(answer) if self._grammar else None
        for rule in self._rules(answer):
            narrower = rule if allowed is None else allowed & rule
            if narrower.any():
                allowed = narrower
        return allowed

    def _rules(self, answer: list[int]) -> Iterator[Mask]:
        """The masks that apply, the strongest first."""
        if self._budget and (forced := self._budget.forced_after(answer)) is not None:
            yield token_mask([forced], self._vocab_size)
        if self._no_lone_word is not None:
            yield self._no_lone_word
        begun = self._words.get(answer[-1], ()) if answer else ()
        if endings := [word[-1] for word in begun if answer[1 - len(word) :] == word[:-1]]:
            yield self._all_but(endings)
        if len(answer) < self._min_tokens:
            yield self._no_end

    def _all_but(self, tokens: Iterable[int]) -> Mask:
        mask = ~token_mask(tokens, self._vocab_size)
        if used := self._vocab_size % 32:
            mask[-1] &= (1 << used) - 1
        return mask


class _Budget:
    """Closes the reasoning of an answer that has used up its thinking budget."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._budget = budget
        self._spell = tokenizer.token_bytes
        self._closing = tuple(map(self._spell, budget.closing))
        self._counter = ReasoningCounter(budget.markers, tokenizer)
        self._counted: list[int] = []
        self._states = [self._counter.start]
        """The state after each of the last few of `_counted`, since drafts may be taken back."""

    def forced_after(self, answer: list[int]) -> int | None:
        state = self._state_after(answer)
        line_break = None if state.held else self._budget.line_break
        excess = state.total + (line_break is not None) - self._budget.tokens
        if state.phase != "inside" or excess < 0:
            return None
        if excess < _LONGEST_PARTIAL_CHARACTER and state.total and self._inside_character(answer):
            return None
        if line_break is not None and (excess == 0 or answer[-1] != line_break):
            return line_break
        written = len(state.held) if state.held == self._closing[: len(state.held)] else 0
        return self._budget.closing[written]

    def _state_after(self, answer: list[int]) -> ReasoningState:
        shared = shared_length(self._counted, answer)
        kept = len(self._states) - (len(self._counted) - shared)
        if kept < 1:
            shared, kept, self._states = 0, 1, [self._counter.start]
        del self._counted[shared:], self._states[kept:]
        for token in answer[shared:]:
            self._counted.append(token)
            self._states.append(self._counter.after(self._states[-1], token))
        del self._states[:-_STATES_KEPT]
        return self._states[-1]

    def _inside_character(self, answer: list[int]) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        decoder.decode(b"".join(map(self._spell, answer[-_LONGEST_PARTIAL_CHARACTER:])))
        return bool(decoder.getstate()[0])


def token_mask(tokens: Iterable[int], vocab_size: int) -> Mask:
    """Has the bits of those tokens that are in the vocabulary."""
    bits = np.zeros(-(-vocab_size // 32) * 32, np.uint8)
    bits[[token for token in tokens if 0 <= token < vocab_size]] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def shared_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    while first[:length] != second[:length]:  # They differ, if at all, in the last few tokens.
        length -= 1
    return length
