"""Splits a reply into reasoning, content and tool calls, as its text arrives."""

import secrets
from dataclasses import dataclass

from instep_router.replies.calls import READ_CALL
from instep_router.replies.deltas import CallDelta, ReplyDelta, join_calls
from instep_router.replies.dialects import CallFormat, ReasoningFormat
from instep_router.replies.reader import MalformedError, Reader, Reading
from instep_router.text.messages import Tool


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyLayout:
    """What one reply may hold. With the defaults, all of it is content."""

    reasoning: ReasoningFormat | None = None
    reasoning_open: bool = False
    """The prompt ends inside the reasoning block."""
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    one_call: bool = False
    calls_come_first: bool = False
    """A marker after the start is content."""


class _Trimmed:
    """Text whose last white space is held back, since it may only lead up to a marker."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._held = ""
        self._gap: str | None = None  # None until there is text.

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._pieces += [self._gap or "", self._held, body]
            self._gap = self._held = ""
        self._held += text[len(body) :]

    def interrupt(self) -> None:
        """What is held back now counts only if there is text on both sides of it."""
        if self._gap is not None:
            self._gap += self._held
        self._held = ""

    def release(self) -> None:
        self._pieces.append(self._held)
        self._held = ""

    def read(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text


class ReplyParser:
    def __init__(self, layout: ReplyLayout) -> None:
        self.done = False
        """The only call that was allowed is complete, and further text is ignored."""
        self._layout = layout
        self._tools = {tool.name: tool for tool in layout.tools}
        self._reader = Reader()
        self._content, self._reasoning = _Trimmed(), _Trimmed()
        self._calls: list[CallDelta] = []
        self._begun = 0
        self._complete = 0
        self._malformed: set[int] = set()
        self._cut = False
        self._only_content = False
        """No marker can come any more, so text passes the reader by."""
        self._steps = self._reply()

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and every one of them is whole."""
        return 0 < self._begun == self._complete

    def push(self, text: str) -> None:
        if self._only_content:
            self._write_content(text)
            return
        self._reader.feed(text)
        next(self._steps, None)

    def finish(self, *, cut: bool) -> None:
        """If the reply was `cut` by a limit, a call in progress stays as far as it came."""
        self._cut, self._reader.ended = cut, True
        next(self._steps, None)

    def read(self) -> ReplyDelta:
        """All that was found since the last read."""
        if not (self._calls or self._malformed):
            return ReplyDelta(self._content.read(), self._reasoning.read())
        calls, self._calls = join_calls(self._calls), []
        malformed, self._malformed = frozenset(self._malformed), set()
        return ReplyDelta(self._content.read(), self._reasoning.read(), calls, malformed)

    def begin_call(self, name: str) -> Tool:
        if name not in self._tools:
            raise MalformedError
        self._calls.append(CallDelta(self._begun, f"call_{secrets.token_hex(12)}", name))
        self._begun += 1
        return self._tools[name]

    def add_arguments(self, text: str) -> None:
        if text:
            self._calls.append(CallDelta(self._begun - 1, arguments=text))

    def _reply(self) -> Reading[None]:
        reader, layout = self._reader, self._layout
        if layout.reasoning:
            yield from self._read_reasoning(layout.reasoning)
        if form := layout.calls:
            anywhere = bool(form.open) and not layout.calls_come_first
            while (yield from self._find_calls(form, anywhere)):
                good = yield from self._read_calls(form)
                if self.done:
                    return
                if not (good or anywhere):
                    break
            self._content.release()
        self._write_content(reader.rest())
        self._only_content = True

    def _write_content(self, text: str) -> None:
        self._content.write(text)
        self._content.release()

    def _read_reasoning(self, form: ReasoningFormat) -> Reading[None]:
        reader = self._reader
        space = yield from reader.space()
        if not (yield from reader.accept(form.open)) and not self._layout.reasoning_open:
            reader.put_back(space)
            return
        yield from reader.space()
        yield from reader.copy_until((form.close,), self._reasoning.write)
        while (yield from reader.accept("\n")):
            pass

    def _find_calls(self, form: CallFormat, anywhere: bool) -> Reading[bool]:
        """Reads up to and including the opening marker."""
        reader = self._reader
        if anywhere:
            return bool((yield from reader.copy_until((form.open,), self._content.write)))
        self._content.write((yield from reader.space()))
        if form.open:
            return bool((yield from reader.accept(form.open)))
        return (yield from reader.peek()) == "{"

    def _read_calls(self, form: CallFormat) -> Reading[bool]:
        """False if some of the text was not a call, and went to the content."""
        reader = self._reader
        reader.taken()
        opening, begun = form.open, self._begun
        try:
            if form.listed:
                yield from reader.expect("[")
            more = True
            while more:
                yield from READ_CALL[form.syntax](reader, self)
                self._complete += 1
                self._content.interrupt()
                opening, begun = "", self._begun
                reader.taken()
                if self._layout.one_call:
                    self.done = True
                    return True
                more = form.listed and (yield from reader.expect(",", "]")) == ","
            yield from self._read_closing(form)
            return True
        except MalformedError:
            self._give_up(opening, begun)
            return False

    def _read_closing(self, form: CallFormat) -> Reading[None]:
        """A call is good without its closing marker, which models do forget."""
        reader = self._reader
        yield from reader.space()
        if not (yield from reader.accept(form.close or ";")) and reader.starved:
            raise MalformedError
        yield from reader.space()

    def _give_up(self, opening: str, begun: int) -> None:
        reader, unfinished = self._reader, self._begun > begun
        after_call = self._complete > 0 and not opening
        text = opening + reader.taken()
        cut_in_arguments = unfinished and self._cut
        only_closing_missing = after_call and not unfinished and not text.strip("] \n")
        if reader.starved and (cut_in_arguments or only_closing_missing):
            reader.drop_rest()
            return
        if unfinished:
            self._malformed.add(begun)
        self._content.write(text)
