"""Anthropic's `tools` and `tool_choice`."""

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from instep_core.errors import quote
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject
from instep_router.types.messages import Tool
from instep_router.types.output_spec import ToolUse


class OfferedTool(JsonObject):
    harmless: ClassVar = frozenset({"cache_control", "defer_loading", "allowed_callers"})

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Array[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False
    eager_input_streaming: bool = False

    @classmethod
    def reshape(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A tool of another type is hosted by Anthropic, or known only to its models."""
        kind = given.get("type")
        if kind == "function":
            raise FieldError("is OpenAI's. Send name, description and input_schema.", "type")
        if kind in (None, "custom"):
            return given
        if given.get("input_schema") is not None:  # No hosted tool has one.
            raise FieldError(f"is {quote(kind)}; expected custom beside an input_schema.", "type")
        return {"type": kind}

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "custom" and self.input_schema is None:
            raise FieldError("is required.", "input_schema")
        return self

    def to_tool(self) -> Tool:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of its input: {examples}".lstrip()
        return Tool(self.name, description, self.input_schema, self.strict, wrapped=False)


class ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise FieldError('is required if type is "tool", and only then.', "name")
        return self


class WithTools(JsonObject):
    tools: Array[OfferedTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")

    def tool_use(self) -> ToolUse:
        choice = self.tool_choice
        tools = tuple(tool.to_tool() for tool in self.tools if tool.type == "custom")
        mode = "required" if choice.type == "any" or choice.type == "tool" else choice.type
        return ToolUse(tools, mode, choice.name, parallel=not choice.disable_parallel_tool_use)

    def tool_paths(self) -> dict[str, str]:
        """From the router's paths, which count no skipped tools, to those of the request."""
        paths = {}
        kept = (place for place, tool in enumerate(self.tools) if tool.type == "custom")
        for index, place in enumerate(kept):
            paths[f"tools[{index}]"] = f"tools[{place}]"
            paths[f"tools[{index}].parameters"] = f"tools[{place}].input_schema"
        return paths
