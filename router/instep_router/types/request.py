"""The one request type that every frontend builds. Nothing in it has been checked yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from instep_core.messages import FinishReason, ImageSpan
from instep_router.types.messages import Message
from instep_router.types.output_spec import Structure, ToolUse
from instep_router.types.pooling import Embed, Rerank


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    add_generation_prompt: bool = True
    tool_use: ToolUse = field(default_factory=ToolUse)
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    continue_final_message: bool = False
    """The answer goes on from the last message's text. It overrides `add_generation_prompt`."""
    reasoning_effort: str | None = None
    """For templates that read it. `none` turns thinking off, and any other level turns it on."""


@dataclass(frozen=True, slots=True)
class Encoded:
    """A prompt as a worker takes it."""

    tokens: tuple[int, ...]
    message_ends: tuple[int, ...] = ()
    images: tuple[ImageSpan, ...] = ()
    chat: bool = False
    """A chat's answer is a text of its own, and by default may fill the context."""


Prompt = str | tuple[int, ...] | Chat | Encoded
"""Text, token ids, messages for the chat template, or what `PromptCodec` made of those."""


class StopRule(Protocol):
    """A further reason to end one choice. It sees the text that the stop strings let through."""

    @property
    def finish_reason(self) -> FinishReason | None:
        """Set once the choice must end."""

    def push(self, text: str) -> str:
        """Called for each token, even with no text. Returns what is kept of it."""

    def finish(self) -> None:
        """Called when the choice ends, for whatever reason."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestOptions:
    """A request's options as the caller gave them. None takes the model's default."""

    max_tokens: int | None = None
    """-1 asks for all the room that the context has."""
    min_tokens: int = 0
    """No end token or stop string ends an answer before it has this many tokens."""
    thinking_budget: int | None = None
    """The most tokens of reasoning, after which it is closed by force. -1 sets no limit."""
    fit_max_tokens: bool = False
    """A `max_tokens` that the context has no room for is lowered, rather than refused."""
    sampling: Mapping[str, float] = field(default_factory=dict)
    """Those of `SAMPLING_OPTIONS` that the caller set."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    bad_words: tuple[str, ...] = ()
    """Words whose tokens the answer may not have."""
    add_special_tokens: bool | None = None
    """Whether the tokenizer adds tokens such as BOS. By default it does to text, not to chats."""
    skip_special_tokens: bool = True
    """Whether the answer's text leaves special tokens out."""
    logprobs: int | None = None
    """How many alternatives come with each log-probability. None reports none at all."""
    echo: bool = False
    """Each choice begins with its prompt, which is scored if `logprobs` is set."""
    prompt_logprobs: int | None = None
    """Scores the prompt, with this many alternatives for each token."""
    cache_salt: str = ""
    """Requests share cached prefixes only if their salts are equal."""
    structure: Structure | None = None
    """The form that the answer must take."""
    priority: int = 0
    """Lower runs sooner."""
    system_fingerprint: str = ""
    """Only a worker that gives this fingerprint may serve the request. Empty allows any."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """The options that the caller's protocol spells differently, such as llama.cpp's `n_cmpl`."""

    def field_name(self, option: str) -> str:
        """What an error must call the option."""
        return self.field_names.get(option, option)


@dataclass(frozen=True, slots=True, kw_only=True)
class Resume:
    """What a caller has of a stream that broke."""

    fingerprint: str
    prompt_digest: str = ""
    choices: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """The index and the tokens of each choice that has appeared in it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompts: tuple[Prompt, ...]
    """Choice `i` of prompt `p` has the index `p * n + i` in the reply."""
    options: RequestOptions = field(default_factory=RequestOptions)
    model: str = ""
    """Empty means the served model."""
    stop_rule: Callable[[], StopRule] | None = None
    """Called once for each choice."""
    resume: Resume | None = None
    pooling: Embed | Rerank | None = None
    """In place of `prompts`, for an embedder or a reranker."""
    likely_cached: int = 0
    """Tokens of the prompt that count against a key's limit only once the cache has missed them."""
