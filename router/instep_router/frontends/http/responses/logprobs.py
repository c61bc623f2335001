"""The log-probabilities of a response, which its last events repeat and so must be kept."""

from instep_core.logprobs import PackedLogprobs
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.config import MAX_LOGPROBS
from instep_router.frontends.http.completions.logprobs import chat_logprobs
from instep_router.frontends.http.shared.pieces import LazyArray
from instep_router.requests.generation import Generation
from instep_router.types.events import Delta


class TextLogprobs:
    """The scores of a generation's tokens, handed out in order from the reasoning's end on."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self._choice = generation.choices[0]
        self._tokenizer = tokenizer
        self._scores = PackedLogprobs()
        self._taken = 0

    def add(self, delta: Delta) -> None:
        self._scores += delta.logprobs

    def take(self) -> range:
        """The places of the tokens since the last call."""
        start = max(self._taken, self._choice.reasoning_end)
        self._taken = len(self._scores)
        return range(min(start, self._taken), self._taken)

    def shown(self, places: range) -> LazyArray:
        tokens = tuple(self._choice.tokens[places.start : places.stop])
        scores = self._scores.part(places.start, places.stop, MAX_LOGPROBS)
        content: LazyArray = chat_logprobs(self._tokenizer, Delta(0, "", tokens, scores))["content"]
        return content
