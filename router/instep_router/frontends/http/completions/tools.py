"""The tools that a caller offers, and its `tool_choice`."""

from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from instep_core.errors import quote
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject
from instep_router.types.messages import Tool
from instep_router.types.output_spec import MAX_TOOLS, ToolUse


class Function(JsonObject):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(JsonObject):
    harmless: ClassVar = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(JsonObject):
    mode: Literal["auto", "required"]
    tools: Array[ChatTool] = Field(max_length=MAX_TOOLS)


class AllowedToolsChoice(JsonObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class WithTools(JsonObject):
    tools: Array[ChatTool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tool_choice")
    @classmethod
    def _check_choice(cls, choice: Any) -> Any:
        match choice:
            case "none" | "auto" | "required" | {"type": "function", "function": {"name": str()}}:
                return choice
            case {"type": "allowed_tools"}:
                return AllowedToolsChoice.model_validate(choice).allowed_tools
        raise FieldError(
            f'is {quote(choice)}; expected "none", "auto", "required", '
            '{"type": "function", "function": {"name": "..."}} or {"type": "allowed_tools", ...}.'
        )

    def tool_use(self) -> ToolUse:
        functions = (tool.function for tool in self.tools)
        tools = tuple(Tool(f.name, f.description, f.parameters, f.strict) for f in functions)
        if isinstance(self.tool_choice, dict):
            return ToolUse(tools, "required", self.tool_choice["function"]["name"])
        if isinstance(choice := self.tool_choice, AllowedTools):
            names = tuple(tool.function.name for tool in choice.tools)
            return ToolUse(tools, choice.mode, parallel=self.parallel_tool_calls, allowed=names)
        return ToolUse(tools, self.tool_choice, parallel=self.parallel_tool_calls)
