"""The description of a model's replies. It drives the parser, the grammar and written histories."""

import re
from dataclasses import dataclass
from typing import Literal

GEMMA_QUOTE = '<|"|>'
NAME_CHARACTERS = "[A-Za-z0-9_.:-]"

# Slots: private-use characters that stand in a format's texts for what differs between calls.
NAME, ID, INDEX, KEY = "\ue000", "\ue001", "\ue002", "\ue003"
_SLOT = re.compile(f"([{NAME}-{KEY}])")

Syntax = Literal["json", "tags", "python", "raw_python", "gemma"]


def split_slots(text: str) -> list[str]:
    """Fixed texts and slots in turn. The first and the last are texts, which may be empty."""
    return _SLOT.split(text)


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """The markers around a block of reasoning."""

    open: str
    close: str
    channel: str = ""
    """The token that `open` starts with, if blocks may also stand later in the output."""
    before: str = ""
    """White space that the model writes before `open`."""
    closes_on_new_line: bool = False
    """The model writes a line break before `close`."""


@dataclass(frozen=True, slots=True)
class ContentFormat:
    """The markers around an answer's text. Most models have none."""

    open: str = ""
    closings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ArgumentTags:
    """Arguments that are written one by one, as `before_key KEY after_key VALUE after_value`."""

    before_key: str
    after_key: str
    after_value: str
    """May repeat the KEY."""
    typed: tuple[tuple[str, str], ...] = ()
    """Types of JSON that have an `after_key` of their own. The usual one then marks a string."""
    item: str = ""
    """The key of an array's items, if arrays and objects are nested tags rather than JSON."""
    quotes: tuple[str, str] | None = None
    """What may stand around a string, as in `<![CDATA[...]]>`."""
    empty: str = ""
    """White space that stands for no arguments."""


@dataclass(frozen=True, slots=True)
class CallKeys:
    """The keys of a call that is one JSON object."""

    name: str = "name"
    arguments: str = "arguments"
    others: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """Tool calls, as `open lead CALL trail close`, where a CALL is `start ARGUMENTS end`.

    The texts keep the template's white space. A grammar demands it, and the parser does not.
    """

    syntax: Syntax
    """The notation of the arguments."""
    open: str
    """Without one, calls can only stand at the start of the answer."""
    other_opens: tuple[str, ...] = ()
    """What the model may write in place of `open`."""
    lead: str = ""
    start: str
    """Holds the NAME, and perhaps an ID or an INDEX."""
    end: str = ""
    trail: str = ""
    close: str = ""
    separator: str | None = None
    """What stands between two calls. None if a reply has only one."""
    shared: bool = False
    """One `open` and `close` hold all the calls. Otherwise each call has its own."""
    before: str = ""
    after: str = ""
    """White space and content markers that the model may write around all the calls."""
    implied: bool = False
    """A reply that starts with a call leaves out `open`, as the prompt ends with it."""
    keys: CallKeys | None = None
    tags: ArgumentTags | None = None
    free_spacing: bool = False
    """JSON arguments are spaced in an unusual way, such as over several lines."""
    always_held: bool = False
    """The model was not trained on this format, so a grammar holds every call."""

    @property
    def listed(self) -> bool:
        """The calls stand in square brackets."""
        return self.lead.strip() == "["

    @property
    def call_head(self) -> str:
        """The fixed text that every call starts with, if there is any."""
        return split_slots(self.start)[0].strip().removesuffix(' "' if self.keys else "")

    @property
    def head(self) -> str:
        """The fixed text that follows `open`, if there is any."""
        if self.keys and not (self.open or self.listed):
            return "{"
        return self.lead.strip() + self.call_head

    @property
    def openings(self) -> tuple[str, ...]:
        """The texts that announce a call wherever they stand. Qwen3-Coder often skips `open`."""
        if not self.open:
            return ()
        own_tag = self.tags and self.head.startswith("<") and not self.shared
        return (self.open, self.head) if own_tag else (self.open,)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyFormat:
    """All that is known of how one model writes its replies."""

    reasoning: ReasoningFormat | None = None
    content: ContentFormat = ContentFormat()
    calls: CallFormat | None = None
    """None if the template writes calls in a way that could not be worked out."""
    harmony: bool = False
    """A reply is a series of gpt-oss's messages, each with a header that says what it holds."""
