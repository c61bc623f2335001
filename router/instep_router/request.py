"""The one request type that every front builds. Nothing in it has been checked yet."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from instep_router.text.chat import Message


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    add_generation_prompt: bool = True


Prompt = str | tuple[int, ...] | Chat
"""Text, token ids, or messages for the chat template."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """None takes the model's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many alternatives come with each log-probability. None reports no scores."""
    echo: bool = False
    """Each choice begins with its prompt, which is scored if `logprobs` is set."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompts: tuple[Prompt, ...]
    """Choice `i` of prompt `p` has the index `p * n + i` in the reply."""
    options: Options = field(default_factory=Options)
    model: str = ""
    """Empty means the served model."""
