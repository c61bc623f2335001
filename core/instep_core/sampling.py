"""A job's sampling parameters, and the declaration of each numeric option."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, NamedTuple, get_args, get_origin


class Range(NamedTuple):
    """The values that a caller may give, both ends included."""

    low: float
    high: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningMarkers:
    """The texts between which an answer's reasoning stands."""

    open: str
    close: str
    opened: bool = False
    """The prompt ends inside the reasoning."""
    reopens: bool = False
    """Reasoning may stand anywhere in the answer, and not only at its start."""
    closes_on_new_line: bool = False
    """The model writes a line break before `close`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkingBudget:
    """A limit on an answer's reasoning."""

    tokens: int
    markers: ReasoningMarkers
    closing: tuple[int, ...]
    """The tokens that spell the closing marker, which are forced at the limit."""
    line_break: int | None = None
    """Forced as the reasoning's last token. Without it, SmolLM3 starts its turn again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """A job's sampling parameters, with every default resolved and every range checked.

    A field with a `Range` is the one declaration of a sampling option. The frontends accept it
    under that name, generation_config.json may set its default, and the sampler kernels get it.
    """

    seed: int
    """Any integer; it is used modulo 2**64."""
    max_tokens: int
    """Counts `Job.generated` too. Zero only computes (and perhaps scores) the prompt."""
    temperature: Annotated[float, Range(0, 2)] = 1.0
    """Divides the logits. Zero is greedy."""
    top_k: Annotated[int, Range(-1, 2**31 - 1)] = 0
    """Keeps this many of the likeliest tokens. Zero keeps all, and so does a caller's -1."""
    top_p: Annotated[float, Range(0, 1)] = 1.0
    """Keeps the fewest likeliest tokens whose probabilities sum to this. Zero is refused."""
    min_p: Annotated[float, Range(0, 1)] = 0.0
    """Drops tokens less likely than this fraction of the likeliest."""
    presence_penalty: Annotated[float, Range(-2, 2)] = 0.0
    """Subtracted once from the logit of each token in the answer so far."""
    frequency_penalty: Annotated[float, Range(-2, 2)] = 0.0
    """Subtracted from a token's logit for each time that it is in the answer so far."""
    repetition_penalty: Annotated[float, Range(0.01, 10)] = 1.0
    """Above 1, makes the tokens of the prompt and of the answer so far less likely."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    """Includes the model's end tokens, unless the caller asked to ignore them."""
    logprobs: int | None = None
    """How many alternatives come with each log-probability. None reports none at all."""
    score_prompt: bool = False
    """Also score the prompt's tokens, with `prompt_alternatives` alternatives."""
    prompt_logprobs: int | None = None
    grammar: str | None = None
    """An llguidance grammar that the answer must follow."""
    min_tokens: int = 0
    """Stop tokens and the model's end tokens are forbidden until the answer has this many."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Runs of tokens that the answer may not have."""
    thinking_budget: ThinkingBudget | None = None

    @property
    def prompt_alternatives(self) -> int:
        return (self.logprobs or 0) if self.prompt_logprobs is None else self.prompt_logprobs

    @property
    def has_token_rules(self) -> bool:
        """Whether tokens are forbidden or forced by anything but a grammar."""
        return bool(self.min_tokens or self.bad_words or self.thinking_budget)

    def options(self) -> dict[str, Any]:
        """The value of each of `SAMPLING_OPTIONS`."""
        return {name: getattr(self, name) for name in SAMPLING_OPTIONS}


SAMPLING_OPTIONS: dict[str, tuple[type, Range]] = {
    option.name: get_args(option.type)
    for option in fields(Sampling)
    if get_origin(option.type) is Annotated
}
"""The type and range of each sampling option, by name."""
