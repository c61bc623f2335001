"""The format of one choice's output."""

from dataclasses import dataclass, field

from instep_router.prompts.chat.formats.description import (
    CallFormat,
    ContentFormat,
    ReasoningFormat,
)
from instep_router.types.messages import Tool


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputFormat:
    """The reasoning and tool call formats that one choice's output may use.

    With the defaults, all of the output is content.
    """

    reasoning: ReasoningFormat | None = None
    reasoning_open: bool = False
    """The prompt ends inside the reasoning block."""
    continued: bool = False
    """The prompt ends inside a message, so white space at the output's start is part of that."""
    content: ContentFormat = field(default_factory=ContentFormat)
    content_open: bool = False
    """The prompt ends inside the answer's text."""
    harmony: bool = False
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    one_call: bool = False
    structured: bool = False
    """The content follows a grammar, so a marker after its start is part of it."""
