"""The JSON that callers send about contexts."""

from typing import Any

from pydantic import Field, field_validator

from instep_router.config import MAX_IMAGES, MAX_MESSAGES
from instep_router.contexts.contents import Contents
from instep_router.frontends.http.completions.messages import ChatMessage
from instep_router.frontends.http.completions.schemas import TextBody
from instep_router.frontends.http.completions.tools import ChatTool
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject
from instep_router.types.messages import Tool
from instep_router.types.request import Request


class _Image(JsonObject):
    url: str


class WithContents(JsonObject):
    text: str = ""
    tokens: Array[int] = Field(default_factory=list)
    messages: Array[ChatMessage] = Field(default_factory=list, max_length=MAX_MESSAGES)
    images: Array[_Image] = Field(default_factory=list)
    parse_special: bool = True
    tools: Array[ChatTool] = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None

    @field_validator("images", mode="before")
    @classmethod
    def _wrap_bare_urls(cls, images: Any) -> Any:
        if not isinstance(images, list):
            return images
        if len(images) > MAX_IMAGES:
            raise FieldError(f"has {len(images)} items; the limit is {MAX_IMAGES}.")
        return [{"url": image} if isinstance(image, str) else image for image in images]

    def contents(self) -> Contents:
        functions = (tool.function for tool in self.tools)
        return Contents(
            text=self.text,
            tokens=tuple(self.tokens),
            messages=tuple(message.to_message() for message in self.messages),
            images=tuple(image.url for image in self.images),
            parse_special=self.parse_special,
            tools=tuple(Tool(f.name, f.description, f.parameters) for f in functions),
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            reasoning_effort=self.reasoning_effort,
        )


class CreateBody(WithContents):
    id: str | None = None
    model: str = ""
    cache_salt: str = ""


class ChangeBody(JsonObject):
    expected_length: int | None = None


class AppendBody(ChangeBody, WithContents):
    pass


class TruncateBody(ChangeBody):
    length: int


class ForkBody(ChangeBody):
    id: str | None = None


class GenerateBody(TextBody):
    expected_length: int | None = None

    def to_request(self) -> Request:
        return self.request_for((), self.logprobs)
