"""What one reply may hold."""

from dataclasses import dataclass

from instep_router.outputs.dialects import CallFormat, ReasoningFormat
from instep_router.types.messages import Tool


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyLayout:
    """With the defaults, all of the reply is content."""

    reasoning: ReasoningFormat | None = None
    reasoning_open: bool = False
    """The prompt ends inside the reasoning block."""
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    one_call: bool = False
    structured: bool = False
    """The content follows a grammar, so a marker after its start is part of it."""
