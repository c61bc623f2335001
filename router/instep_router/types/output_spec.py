"""What a request asks of its output. Nothing in it has been checked yet."""

from dataclasses import dataclass, replace
from typing import Literal

from instep_router.types.messages import Tool

MAX_TOOLS = 512


@dataclass(frozen=True, slots=True)
class Structure:
    kind: Literal["json_object", "json_schema", "regex", "choice", "grammar"]
    value: object
    """By kind: nothing, a schema or its JSON text, a pattern, strings, or Lark or GBNF text."""
    field: str
    """Its name in errors."""


@dataclass(frozen=True, slots=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()
    choice: Literal["none", "auto", "required"] = "auto"
    name: str | None = None
    """The one tool that must be called, whatever `choice` is."""
    parallel: bool = True
    allowed: tuple[str, ...] | None = None
    """The names of the tools that may be called. The model is still shown all of them."""

    @property
    def forced(self) -> bool:
        return self.choice == "required" or self.name is not None

    @property
    def strict(self) -> bool:
        """Whether a grammar holds the calls that the model makes of its own accord."""
        limited = self.allowed is not None
        return any(tool.strict or limited for tool in self.offered)

    def narrowed(self) -> "ToolUse":
        """With only the tools that may be called."""
        if self.allowed is None:
            return self
        allowed = set(self.allowed)
        return replace(self, tools=tuple(tool for tool in self.tools if tool.name in allowed))

    @property
    def offered(self) -> tuple[Tool, ...]:
        """The tools that the model is shown."""
        return () if self.choice == "none" and not self.forced else self.tools
