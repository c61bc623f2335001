"""The format of one choice's output."""

from dataclasses import dataclass

from instep_router.outputs.dialects import CallFormat, ReasoningFormat
from instep_router.types.messages import Tool


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputFormat:
    """The reasoning and tool call formats that one choice's output may use.

    With the defaults, all of the output is content.
    """

    reasoning: ReasoningFormat | None = None
    reasoning_open: bool = False
    """The prompt ends inside the reasoning block."""
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    one_call: bool = False
    structured: bool = False
    """The content follows a grammar, so a marker after its start is part of it."""
