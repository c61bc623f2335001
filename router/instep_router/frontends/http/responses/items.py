"""The items of a conversation, as callers send them and as they are stored.

Clients send back whole items, with whatever keys their libraries added, so unknown keys are
ignored here. An unknown type of item or part is refused.
"""

import contextlib
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, SerializeAsAny, field_validator, model_validator

from instep_core.errors import quote
from instep_router.frontends.http.responses.tools import AnyTool, shown_tools
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, Json, OpenObject
from instep_router.frontends.http.shared.packed_text import unpack_text

HOSTED = frozenset(
    {
        *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
        *("mcp_call", "mcp_list_tools", "tool_search_call", "tool_search_output"),
    }
)


class Part(OpenObject):
    """A text or an image, in a message or in a tool's result."""

    type: Literal["input_text", "output_text", "input_image"]
    text: str | None = None
    image_url: str | None = None

    @classmethod
    def reshape(cls, given: Json) -> Json:
        match given:
            case {"type": "refusal", "refusal": text}:
                return {"type": "output_text", "text": text}
            case {"type": "text"}:
                given = given | {"type": "input_text"}
            case {"type": "input_image", "image_url": {"url": url}}:
                given = given | {"image_url": url}
        return super().reshape(given)

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.type == "input_image" and self.image_url is None:
            raise FieldError("is required, since this server keeps no files.", "image_url")
        if self.type != "input_image" and self.text is None:
            raise FieldError("is required.", "text")
        return self


class Item(OpenObject):
    """The base of every item. A bare one is a hosted tool's work, which the model is not shown."""

    type: str
    id: str | None = None


class MessageItem(Item):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Array[Part]

    @classmethod
    def reshape(cls, given: Json) -> Json:
        check_text_or_array(given.get("content"), "parts", "content")
        if isinstance(text := given.get("content"), str):
            kind = "output_text" if given.get("role") == "assistant" else "input_text"
            given = given | {"content": [{"type": kind, "text": text}]}
        return super().reshape(given)


class _Thought(OpenObject):
    text: str


class ReasoningItem(Item):
    content: Array[_Thought] = Field(default_factory=list)
    summary: Array[_Thought] = Field(default_factory=list)
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        """From the fullest form that the client kept."""
        whole = "".join(part.text for part in self.content)
        with contextlib.suppress(ValueError):
            whole = whole or unpack_text(self.encrypted_content)
        return whole or "\n\n".join(part.text for part in self.summary)


class CallItem(Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(CallItem):
    arguments: str


class CustomCallItem(CallItem):
    input: str


class ResultItem(Item):
    call_id: str
    output: Array[Part]

    @field_validator("output", mode="before")
    @classmethod
    def _wrap_text(cls, output: Any) -> Any:
        check_text_or_array(output, "parts")
        return [{"type": "input_text", "text": output}] if isinstance(output, str) else output


class ToolsItem(Item):
    """Tools that the model is offered beside those of `tools`."""

    role: str = "developer"
    tools: Array[AnyTool]


class ItemReference(Item):
    """Stands for an output item of a stored response."""

    type: str = "item_reference"
    id: str


KINDS: dict[str, type[Item]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": ResultItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": ResultItem,
    "additional_tools": ToolsItem,
    "item_reference": ItemReference,
}


def check_text_or_array(given: Any, things: str, name: str | None = None) -> None:
    """A string is read as an array of one, so pydantic's error would offer only the array."""
    if not isinstance(given, str | list | None):
        raise FieldError(f"is {quote(given)}; expected a string or an array of {things}.", name)


def read_item(given: Any) -> Item:
    if not isinstance(given, dict):
        raise FieldError(f"is {quote(given)}; expected an object.")
    kind = given.get("type") or ("item_reference" if given.keys() == {"id"} else "message")
    if not isinstance(kind, str) or not (kind in KINDS or kind in HOSTED):
        raise FieldError(f"is {quote(kind)}; expected one of {', '.join(KINDS)}.", "type")
    return KINDS.get(kind, Item).model_validate(given)


AnyItem = Annotated[SerializeAsAny[Item], PlainValidator(read_item)]


def listed(item: Item) -> Json:
    """As the API lists an input item. It is also how one is stored."""
    shown: Json = item.model_dump(exclude={"tools"}, exclude_none=True) | {"status": "completed"}
    if isinstance(item, ToolsItem):
        shown["tools"] = shown_tools(item.tools)
    for part in shown.get("content") or shown.get("output") or ():
        match part.setdefault("type", "reasoning_text"):
            case "output_text":
                part["annotations"] = []
            case "input_image":
                part["detail"] = "auto"
    for part in shown.get("summary", ()):
        part["type"] = "summary_text"
    return shown
