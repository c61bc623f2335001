"""What a chat is made of. Nothing in it has been checked yet."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class ImagePart:
    source: str | bytes = field(repr=False)
    """A URL, or the bytes of a file. Templates never see it."""
    parent: str = field(default="content", compare=False)
    """For errors: the field of the caller's message that holds it."""


Part = str | ImagePart


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    """A JSON schema for the object of arguments."""
    strict: bool = False
    """A grammar holds its arguments to the schema, even when the call is not forced."""
    wrapped: bool = field(default=True, compare=False)
    """For errors: whether the caller wrote its fields under `function`, as in OpenAI's API."""

    def path(self, index: int, name: str) -> str:
        """Where its field `name` stands in the caller's request."""
        return f"tools[{index}].function.{name}" if self.wrapped else f"tools[{index}].{name}"


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str | tuple[Part, ...] | None
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    extra_json: str = ""
    """Its other keys, as a JSON object. The template is given those that it names."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content or ()

    @property
    def text(self) -> str:
        """The text parts, each on a line of its own."""
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> tuple[ImagePart, ...]:
        return tuple(part for part in self.parts if isinstance(part, ImagePart))

    @property
    def size(self) -> int:
        """In characters, of all that a template may write out."""
        calls = sum(len(call.id) + len(call.name) + len(call.arguments) for call in self.tool_calls)
        labels = (self.name, self.tool_call_id, self.reasoning_content, self.extra_json)
        return len(self.text) + calls + sum(len(label or "") for label in labels)


def template_tool(tool: Tool) -> dict[str, Any]:
    """In the shape that templates expect. Many of them fail where a field is missing."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}
