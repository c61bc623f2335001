"""The shapes of chats, completions and errors, as OpenAI and llama.cpp have them."""

from typing import Literal

from instep_router.frontends.http.openapi.wire_types import Shape

Finish = Literal["stop", "length", "tool_calls"]


class ErrorDetail(Shape):
    message: str
    type: str
    param: str | None
    code: str


class Error(Shape):
    error: ErrorDetail


class CachedTokens(Shape):
    cached_tokens: int


class CompletionTokens(Shape):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    reasoning_tokens: int


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens | None = None
    completion_tokens_details: CompletionTokens | None = None


class TokenLogprob(Shape):
    id: int | None = None
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class PromptLogprob(Shape):
    logprob: float
    rank: int | None
    decoded_token: str


class _WithPrompt(Shape):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, PromptLogprob] | None] | None = None


class _Generated(Shape):
    id: str
    created: int
    model: str
    system_fingerprint: str
    seed: int
    usage: Usage | None = None


class _Choice(Shape):
    index: int
    finish_reason: Finish | None
    token_ids: list[int] | None = None


class ChatLogprobs(Shape):
    content: list[ScoredToken]
    refusal: None


class FunctionCall(Shape):
    name: str | None = None
    arguments: str


class ToolCall(Shape):
    """In a stream, only a call's first piece has its id, type and name."""

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class AssistantMessage(Shape):
    """A whole message, or in a stream what it has gained."""

    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    refusal: None = None


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_WithPrompt, _Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class ChatChunkChoice(_Choice):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunk(_WithPrompt, _Generated):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_WithPrompt, _Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ContextCompletion(Completion):
    """The end of the answer also has the context's new length."""

    length: int | None = None


class LlamaCompletion(Shape):
    """With response_fields, it has just those paths as its keys."""

    index: int | None = None
    content: str | None = None
    tokens: list[int] | None = None
    completion_probabilities: list[ScoredToken] | None = None
    stop: bool | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    tokens_predicted: int | None = None
    tokens_evaluated: int | None = None
    tokens_cached: int | None = None
    truncated: bool | None = None
    stop_type: Literal["limit", "word", "eos"] | None = None
    stopping_word: str | None = None
    generation_settings: dict[str, int | float] | None = None
    timings: dict[str, float] | None = None
