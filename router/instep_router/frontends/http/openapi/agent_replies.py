"""The shapes that Anthropic's Messages API and OpenAI's Responses API reply with."""

from typing import Any, Literal

from instep_router.frontends.http.openapi.completion_replies import ErrorDetail, ScoredToken
from instep_router.frontends.http.openapi.wire_types import Shape
from instep_router.frontends.http.shared.objects import Json


class AnthropicErrorDetail(Shape):
    type: str
    message: str
    param: str | None
    details: dict[str, str] | None = None


class AnthropicError(Shape):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str | None


class TextBlock(Shape):
    type: Literal["text"]
    text: str


class ThinkingBlock(Shape):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class MessageUsage(Shape):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]


class MessageEnding(Shape):
    stop_reason: (
        Literal[
            "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
        ]
        | None
    )
    stop_sequence: str | None


class Message(MessageEnding):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    usage: MessageUsage
    seed: int
    system_fingerprint: str


class BlockDelta(Shape):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None


class MessageEvent(Shape):
    """Its type is also the event's name, and decides which other keys it has."""

    type: Literal[
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
        "ping",
    ]
    message: Message | None = None
    index: int | None = None
    content_block: TextBlock | ThinkingBlock | ToolUseBlock | None = None
    delta: BlockDelta | MessageEnding | None = None
    usage: MessageUsage | None = None


class TokenCount(Shape):
    input_tokens: int


class ResponseTokenCount(TokenCount):
    object: Literal["response.input_tokens"]


class OutputPart(Shape):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: list[Any] | None = None
    logprobs: list[ScoredToken] | None = None


class _OutputItem(Shape):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(_OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputPart]


class OutputReasoning(_OutputItem):
    type: Literal["reasoning"]
    content: list[OutputPart]
    summary: list[Any]
    encrypted_content: str | None = None


class OutputCall(_OutputItem):
    """A function's call has arguments, and a custom tool's has input."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None


class ResponseUsage(Shape):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseFailure(Shape):
    code: str
    message: str
    param: str | None


class Response(Shape):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseFailure | None
    incomplete_details: dict[Literal["reason"], str] | None
    model: str
    seed: int
    system_fingerprint: str
    output: list[OutputMessage | OutputReasoning | OutputCall]
    usage: ResponseUsage | None
    temperature: float
    top_p: float
    background: bool
    store: bool
    instructions: str | None
    previous_response_id: str | None
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    text: Json
    reasoning: Json
    max_output_tokens: int | None
    top_logprobs: int
    truncation: Literal["auto", "disabled"]
    metadata: Json


class ResponseEvent(Shape):
    """Its type, such as response.output_text.delta, is also the event's name."""

    type: str
    sequence_number: int
    response: Response | None = None
    output_index: int | None = None
    item: OutputMessage | OutputReasoning | OutputCall | None = None
    item_id: str | None = None
    content_index: int | None = None
    part: OutputPart | None = None
    delta: str | None = None
    text: str | None = None
    logprobs: list[ScoredToken] | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None


class ResponseErrorEvent(ResponseFailure):
    type: Literal["error"]
    sequence_number: int
    error: ErrorDetail


class InputItemList(Shape):
    object: Literal["list"]
    data: list[Json]
    first_id: str | None
    last_id: str | None
    has_more: bool
