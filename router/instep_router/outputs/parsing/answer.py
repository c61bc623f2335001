"""Splits an answer into content and tool calls, as its text arrives.

Models drop and double their markers. Where that leaves one reading, the call is taken. Where it
leaves two, the text is content, so that no tool runs with arguments that the model did not mean.
"""

import re
import secrets
from collections.abc import Mapping
from dataclasses import replace

from instep_router.outputs.format import OutputFormat
from instep_router.outputs.parsing.calls import read_call
from instep_router.outputs.parsing.reader import MalformedError, Reading, TextReader
from instep_router.outputs.parsing.trimmed import TrimmedText
from instep_router.prompts.chat.formats.description import CallFormat, split_slots
from instep_router.types.deltas import CallDelta, OutputDelta, join_calls
from instep_router.types.messages import Tool

_BRACES = re.compile(r"[\s}]*")


class _UnknownToolError(MalformedError):
    pass


class _Calls:
    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self.deltas: list[CallDelta] = []
        self.begun = 0
        self.in_arguments = False

    def begin_call(self, name: str) -> Tool:
        if name not in self.tools:
            raise _UnknownToolError
        self.deltas.append(CallDelta(self.begun, f"call_{secrets.token_hex(12)}", name))
        self.begun += 1
        self.in_arguments = True
        return self.tools[name]

    def add_arguments(self, text: str) -> None:
        if text:
            self.deltas.append(CallDelta(self.begun - 1, arguments=text))


class AnswerParser:
    """An incremental parser of content and tool calls."""

    def __init__(self, output_format: OutputFormat) -> None:
        self.done = False
        """The only call that was allowed is complete, and further text is ignored."""
        self._format = output_format
        self._reader = TextReader()
        self._content = TrimmedText()
        self._calls = _Calls({tool.name: tool for tool in output_format.tools})
        self._trial: _Calls | None = None
        self._malformed: set[int] = set()
        self._all_whole = True
        self._cut = False
        self._only_content = False
        """No marker can come any more, so text passes the reader by."""
        self._steps = self._answer()

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and every one of them is whole."""
        return self._calls.begun > 0 and self._all_whole

    @property
    def in_arguments(self) -> bool:
        return (self._trial or self._calls).in_arguments

    def push(self, text: str) -> None:
        if self._only_content:
            self._write_content(text)
        elif text:
            self._reader.feed(text)
            next(self._steps, None)

    def finish(self, *, cut: bool) -> None:
        """Text that is pushed after this is content."""
        self._cut, self._reader.ended = cut, True
        next(self._steps, None)

    def read(self) -> OutputDelta:
        """All that was found since the last read."""
        if not (self._calls.deltas or self._malformed):
            return OutputDelta(self._content.read())
        calls, self._calls.deltas = join_calls(self._calls.deltas), []
        malformed, self._malformed = frozenset(self._malformed), set()
        return OutputDelta(self._content.read(), "", calls, malformed)

    def _write_content(self, text: str) -> None:
        self._content.write(text)
        self._content.release()

    def _answer(self) -> Reading[None]:
        if form := self._format.calls:
            anywhere = bool(form.open) and not self._format.structured
            find = self._find_anywhere if anywhere else self._find_at_start
            if anywhere:
                yield from self._restore_opening(form)
            while (yield from find(form)):
                good = yield from self._read_calls(form)
                if self.done:
                    return
                if not (good or anywhere):
                    break
        self._write_content(self._reader.rest())
        self._only_content = True

    def _find_at_start(self, form: CallFormat) -> Reading[bool]:
        self._content.write((yield from self._reader.space()))
        yield from self._restore_opening(form)
        return (yield from self._reader.ahead(form.open or form.head))

    def _restore_opening(self, form: CallFormat) -> Reading[None]:
        """Puts in the marker that the prompt's end stands for, if a call follows."""
        reader = self._reader
        if form.implied and not self._format.content_open:
            space = yield from reader.space()
            before, _, after = split_slots(form.start.lstrip())[:3]
            starts = (before + name + after for name in self._calls.tools)
            reader.put_back(form.open + space if (yield from reader.ahead(*starts)) else space)

    def _find_anywhere(self, form: CallFormat) -> Reading[bool]:
        """Reads the content up to the next calls."""
        reader = self._reader
        # Only a closing marker can confirm a call that lacks its opening one.
        opens = (form.open, *form.other_opens)
        markers = (*opens, form.head) if form.head and form.close else opens
        while marker := (yield from reader.copy_until(markers, self._content.write)):
            reader.put_back(marker)
            reader.taken()
            if marker in opens or (yield from self._try_unmarked(form)):
                return True
        return False

    def _try_unmarked(self, form: CallFormat) -> Reading[bool]:
        """Whether calls follow that lack only the opening marker. If not, reads past the text."""
        reader, tools = self._reader, self._calls.tools
        if form.head not in form.openings:  # Then no grammar has checked these arguments.
            tools = {name: tool for name, tool in tools.items() if not tool.strict}
        trial = self._trial = _Calls(tools)
        try:
            yield from self._read_list(form, trial, one_call=False)
            end = reader.mark()
            yield from reader.space()
            if form.head in form.openings:
                good = (yield from reader.ahead(form.close, *form.openings)) or reader.starved
            else:
                good = yield from reader.ahead(form.close)
            reader.rewind(0 if good else end)
        except MalformedError:
            good = False
            if not trial.begun:
                reader.rewind(0)
                yield from reader.accept(form.head)
        self._trial = None
        self._content.write(reader.taken())
        return good

    def _read_calls(self, form: CallFormat) -> Reading[bool]:
        """One pair of markers and what they hold. False if that went to the content."""
        reader, calls = self._reader, self._calls
        reader.taken()
        first = calls.begun
        while form.open and (yield from reader.accept(form.open, *form.other_opens)):
            yield from reader.space()
        # Otherwise the model only mentions the marker.
        attempted = yield from reader.ahead(form.head, "<", "{", "[", '"')
        try:
            yield from self._read_list(form, calls, one_call=self._format.one_call)
            if not self.done:
                yield from self._read_closing(form)
        except MalformedError as error:
            calls.in_arguments = False
            attempted |= isinstance(error, _UnknownToolError)
            begun = range(first, calls.begun)
            if begun and self._cut and reader.starved:
                self._all_whole = False
                reader.drop_rest()
                return False
            self._malformed.update(begun)
            self._content.write(reader.taken())
            if begun or (attempted and form.close and not isinstance(error, _UnknownToolError)):
                self._all_whole = False
            if (begun or attempted) and form.close:
                # What looks like a call in the rest of this one is only an argument's text.
                closing = yield from reader.copy_until((form.close,), self._content.write)
                self._content.write(closing)
            return False
        self._content.interrupt()
        return True

    def _read_list(self, form: CallFormat, calls: _Calls, *, one_call: bool) -> Reading[None]:
        reader = self._reader
        while form.listed and (yield from reader.accept("[")):
            yield from reader.space()
        while True:
            yield from read_call(reader, calls, form)
            calls.in_arguments = False
            if one_call and form.syntax == "json":
                self.done = True
            if self.done or not form.shared:
                return
            if not (yield from self._another_call(form)):
                break
            if one_call:
                self.done = True
                return
        while form.listed and (yield from reader.accept("]")):
            yield from reader.space()

    def _another_call(self, form: CallFormat) -> Reading[bool]:
        """Whether one follows within the same markers. Reads the separator."""
        reader = self._reader
        yield from reader.space()
        if separator := (form.separator or "").strip():
            more = yield from reader.accept(separator)
            yield from reader.space()
            return bool(more) and not (form.listed and (yield from reader.ahead("]")))
        if (yield from reader.ahead("{" if form.keys else form.call_head)):
            return True
        if reader.starved:
            reader.drop_rest()
        return False

    def _read_closing(self, form: CallFormat) -> Reading[None]:
        reader = self._reader
        yield from reader.space()
        if not form.close:
            yield from reader.accept(";", (form.separator or "").strip())
            yield from reader.space()
            return
        end = reader.mark()
        yield from reader.run(_BRACES)
        if not (yield from reader.accept(form.close)):
            if reader.starved:
                reader.drop_rest()
                return
            reader.rewind(end)
            # A string without escapes may only seem to have ended, so the marker must confirm it.
            if form.syntax != "json" and not (yield from reader.ahead(*form.openings)):
                raise MalformedError
        if self._format.one_call:
            self.done = True
            return
        yield from reader.space()
        while (yield from reader.accept(form.close)):
            yield from reader.space()
        if not form.shared:
            yield from reader.accept_words(form.separator or "")
        if not (yield from reader.ahead(form.head)):
            yield from self._check_tail(form)

    def _check_tail(self, form: CallFormat) -> Reading[None]:
        """A closing marker in the text after a call shows that the call did not end there."""
        reader = self._reader
        end = reader.mark()
        marker = yield from reader.copy_until((form.open, form.close), lambda _: None)
        reader.rewind(end)
        if marker == form.close:
            raise MalformedError


def is_only_calls(output_format: OutputFormat, text: str) -> bool:
    parser = AnswerParser(replace(output_format, one_call=False))
    parser.push(text)
    parser.finish(cut=False)
    return parser.made_calls and not parser.read().content
