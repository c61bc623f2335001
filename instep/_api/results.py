"""What calls return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from instep_core.errors import InstepError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenLogprob:
    """The model's own log-probability of a token, before penalties, temperature and filters."""

    token_id: int
    text: str
    """With U+FFFD for part of a character."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    alternatives: tuple["TokenLogprob", ...]
    """The likeliest tokens at this place, best first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """In a stream, only a call's first piece has `id` and `name`; join `arguments` by `index`."""

    index: int
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EchoedPrompt:
    """The prompt as the model read it."""

    text: str
    """Empty without the option `echo`."""
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    """One answer, or in a stream what that answer gained."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    """Including the token that ended the answer."""
    logprobs: tuple[TokenLogprob, ...]
    """One for each token, if the option `logprobs` is set."""
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    """In a stream, None until the choice's last piece."""
    reasoning_content: str
    tool_calls: tuple[ToolCall, ...]
    prompt: EchoedPrompt | None
    """Set if the option `echo` or `prompt_logprobs` is."""

    @property
    def message(self) -> dict[str, Any]:
        """A whole answer as the assistant's message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The tokens that a request read and wrote."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """How many of `prompt_tokens` came from the prefix cache."""
    accepted_prediction_tokens: int
    """Drafted tokens that the model agreed with."""
    rejected_prediction_tokens: int
    reasoning_tokens: int
    """How many of `completion_tokens` are reasoning."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """A whole answer."""

    choices: tuple[Choice, ...]
    usage: Usage
    seed: int
    system_fingerprint: str
    """While this stays the same, the same request and seed give the same bits."""
    truncated: bool
    """Whether an infill left out text far from the gap."""

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """One piece of a streamed answer. The pieces add up to the `Reply`."""

    choices: tuple[Choice, ...]
    """Only those that gained something."""
    usage: Usage | None
    """Set only in the last piece, which has no choices."""
    seed: int
    system_fingerprint: str
    truncated: bool

    @property
    def text(self) -> str:
        """The text that the first choice gained, which may be none."""
        return "".join(choice.text for choice in self.choices if choice.index == 0)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Embeddings:
    """A vector for each text."""

    vectors: "NDArray[np.float32]"
    """One row for each text, also if there was only one."""
    prompt_tokens: int
    truncated: int
    """How many texts were cut."""
    system_fingerprint: str
    """While this stays the same, the same text gives the same bits."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RankedDocument:
    index: int
    """Its position among the documents that were given."""
    relevance_score: float
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranking:
    """Documents by their relevance to a query."""

    results: tuple[RankedDocument, ...]
    """Best first."""
    prompt_tokens: int
    truncated: int
    system_fingerprint: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextState:
    """What a context holds."""

    tokens: tuple[int, ...]
    cached_tokens: int
    """How many of them a worker has in its prefix cache."""
    images: tuple[range, ...]
    """The positions of each image's, or tile's, placeholder tokens."""
    busy: bool
    """A change is still running, and this is the state before it."""
    model: str
    """The model or adapter that it belongs to."""

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """A served model or adapter. Its context and fingerprint are None until a worker is ready."""

    name: str
    max_context: int | None
    """The most tokens in a prompt and its answer together."""
    system_fingerprint: str | None
    parent: str | None = None
    """For an adapter, the name of its base model."""


class BatchError(InstepError):
    """Some requests of a batch failed. `results` has each one's reply or error, in order."""

    def __init__(self, results: list[Reply | Exception]) -> None:
        super().__init__(results)
        self.results = results

    def __str__(self) -> str:
        failed = [at for at, result in enumerate(self.results) if isinstance(result, Exception)]
        return (
            f"{len(failed)} of {len(self.results)} requests failed; this error's `results` has "
            f"every reply and error. The first, at index {failed[0]}: {self.results[failed[0]]}"
        )
