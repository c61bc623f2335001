"""Chat messages in the shapes that real clients send."""

import json
from typing import Any, Literal

from pydantic import Field, field_validator

from instep_core.errors import quote
from instep_router.config import MAX_MESSAGES
from instep_router.frontends.http.completions.tools import WithTools
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject
from instep_router.prompts.chat.client_messages import MessageKeyError, standard_message
from instep_router.prompts.chat.controls import opens_turn
from instep_router.types.messages import ImagePart, Message, Part, ToolCall
from instep_router.types.request import Chat


class CalledFunction(JsonObject):
    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def _write_object(cls, arguments: Any) -> Any:
        if isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False)
        return arguments


class ChatToolCall(JsonObject):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(JsonObject):
    role: str
    content: Any = None
    name: str | None = None
    tool_calls: Array[ChatToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    extra_json: str = ""

    @classmethod
    def reshape(cls, given: dict[str, Any]) -> dict[str, Any]:
        try:
            return standard_message(given)
        except MessageKeyError as error:
            raise FieldError(f"is not supported. {error}", error.key) from None

    @field_validator("content")
    @classmethod
    def _read_content(cls, content: Any) -> str | tuple[Part, ...]:
        if isinstance(content, str):
            return content
        if isinstance(content, list):
            return tuple(map(_read_part, content))
        raise FieldError(f"is {quote(content)}; expected a string or an array of parts.")

    def to_message(self) -> Message:
        return Message(
            self.role,
            self.content,
            self.name,
            tuple(ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls),
            self.tool_call_id,
            self.reasoning_content,
            self.extra_json,
        )


class WithMessages(WithTools):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @field_validator("messages", mode="before", check_fields=False)
    @classmethod
    def _limit_messages(cls, messages: Any) -> Any:
        if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
            raise FieldError(f"has {len(messages)} items; the limit is {MAX_MESSAGES}.")
        return messages

    def _chat(self, messages: list[ChatMessage]) -> Chat:
        return Chat(
            tuple(m.to_message() for m in messages),
            opens_turn(self.add_generation_prompt, self.continue_final_message),
            self.tool_use(),
            self.chat_template_kwargs,
            self.continue_final_message,
            self.reasoning_effort,
        )


def _read_part(part: Any) -> Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return ImagePart(url)
        case {"type": "video_url" | "video" | "input_video"}:
            raise FieldError("has a video, which is not supported. Send its frames as images.")
    raise FieldError(
        f"has the part {quote(part)}, which is not supported; expected "
        '{"type": "text", "text": "..."} or {"type": "image_url", "image_url": {"url": "..."}}.'
    )
