"""Takes the reasoning out of an output as its text arrives, and passes the answer on."""

from collections.abc import Sequence
from dataclasses import replace

from instep_router.outputs.format import OutputFormat
from instep_router.outputs.parsing.answer import AnswerParser, is_only_calls
from instep_router.outputs.parsing.harmony import BODY_ENDS, Header, read_header
from instep_router.outputs.parsing.reader import Reading, TextReader
from instep_router.outputs.parsing.trimmed import TrimmedText
from instep_router.outputs.stops import StopMatcher
from instep_router.prompts.chat.formats.description import NAME, ReasoningFormat
from instep_router.prompts.chat.formats.known import Harmony
from instep_router.types.deltas import OutputDelta


class OutputParser:
    """The `stop` strings apply to the answer: its content and its calls."""

    def __init__(
        self, output_format: OutputFormat, stop: Sequence[str] = (), *, include_stop: bool = False
    ) -> None:
        self._format = output_format
        self._reader = TextReader()
        self._reasoning = TrimmedText()
        self.matcher = StopMatcher(stop, include=include_stop)
        self._answer = AnswerParser(output_format)
        self._answering = False
        self._cut = False
        self._only_answer = False
        """No reasoning can come any more, so text passes the reader by."""
        self._returned = False
        """The output has spelled its own end."""
        self._steps = self._messages() if output_format.harmony else self._output()

    @property
    def done(self) -> bool:
        """A stop string came, or the only call that was allowed. Further text is ignored."""
        return self._answer.done or self._returned or self.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        return self.matcher.found

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and every one of them is whole."""
        return self._answer.made_calls

    def push(self, text: str) -> None:
        if self._only_answer:
            self._write_answer(text)
            return
        self._reader.feed(text)
        next(self._steps, None)

    def finish(self, *, cut: bool) -> None:
        """If the output was `cut` by a limit, a call in progress stays as far as it came."""
        self._cut, self._reader.ended = cut, True
        next(self._steps, None)
        self._answer.push(self.matcher.push("", final=True))
        self._answer.finish(cut=cut and self.stop_string is None)

    def read(self) -> OutputDelta:
        """All that was found since the last read."""
        delta, reasoning = self._answer.read(), self._reasoning.read()
        return replace(delta, reasoning=reasoning) if reasoning else delta

    def _write_answer(self, text: str) -> None:
        if text:
            self._answering = True
            self._answer.push(self.matcher.push(text))

    def _output(self) -> Reading[None]:
        reader, output_format = self._reader, self._format
        if form := output_format.reasoning:
            space = yield from reader.space()
            if output_format.reasoning_open and output_format.continued:
                self._reasoning.write(space)
            if (yield from reader.accept(form.open)) or output_format.reasoning_open:
                yield from self._read_block(form)
            else:
                reader.put_back(space)
            if not output_format.structured:
                yield from self._skip_stray_closings(form)
        yield from self._skip_content_markers()
        if not output_format.structured:
            yield from self._read_later_markers(form)
        self._write_answer(reader.rest())
        self._only_answer = True

    def _messages(self) -> Reading[None]:
        """Harmony. A call reaches the answer's parser with its header spelled in one way."""
        reader, calls = self._reader, self._format.calls
        usual = Header("analysis" if self._format.reasoning_open else "final")
        in_body = self._format.reasoning_open or self._format.content_open
        while (yield from reader.peek()):
            header = usual if in_body else (yield from read_header(reader)) or Header("final")
            in_body = False
            write = self._write_answer
            if header.tool and calls:
                write(calls.open + calls.start.replace(NAME, header.tool))
            elif header.channel == "analysis":
                self._reasoning.interrupt()
                write = self._reasoning.write
            while (end := (yield from reader.copy_until(BODY_ENDS, write))) and (
                self._answer.in_arguments
            ):
                write(end)
            if end in Harmony.STOPS:
                self._returned = True
                return
            if end != Harmony.END:
                reader.put_back(end)

    def _skip_content_markers(self) -> Reading[None]:
        reader, content = self._reader, self._format.content
        opening = "" if self._format.content_open else content.open
        while opening or content.closings:
            space = yield from reader.space()
            if not (yield from reader.accept(opening, *content.closings)):
                reader.put_back(space)
                return
            if opening and not content.closings:
                return

    def _skip_stray_closings(self, form: ReasoningFormat) -> Reading[None]:
        space = yield from self._reader.space()
        while (yield from self._reader.accept(form.close)):
            space = (yield from self._reader.space()).lstrip("\n")
        self._reader.put_back(space)

    def _read_later_markers(self, form: ReasoningFormat | None) -> Reading[None]:
        """Drops those that close the text. Gemma 4 may also think again, or write a stray one."""
        reader, markers = self._reader, self._format.content.closings
        if form and form.channel:
            markers += (form.channel, form.close)
        while markers and (marker := (yield from reader.copy_until(markers, self._write_answer))):
            if self.done:
                return
            if self._answer.in_arguments:
                self._write_answer(marker)
            elif (
                form
                and marker == form.channel
                and (yield from reader.accept(form.open[len(marker) :]))
            ):
                self._reasoning.interrupt()
                yield from self._read_block(form)

    def _read_block(self, form: ReasoningFormat) -> Reading[None]:
        """From after the opening marker through the closing one."""
        reader, calls = self._reader, self._format.calls
        yield from reader.space()
        while (yield from reader.accept(form.open)):
            yield from reader.space()
        markers = (form.close, *(calls.openings if calls else ()))
        while marker := (yield from reader.copy_until(markers, self._reasoning.write)):
            if marker == form.close:
                break
            assert calls is not None
            marker += yield from reader.space()
            if marker.startswith(calls.head) or (yield from reader.ahead(calls.head)):
                yield from self._read_from_call(form, marker)
                break
            self._reasoning.write(marker)
        while not self._answering and (yield from reader.accept("\n")):
            pass

    def _read_from_call(self, form: ReasoningFormat, start: str) -> Reading[None]:
        """A call in a block is a draft if the block is closed, and the answer if it never is."""
        pieces = [start]
        closed = yield from self._reader.copy_until((form.close,), pieces.append)
        text = "".join(pieces)
        if closed or self._cut:
            self._reasoning.write(text)
            return
        if not is_only_calls(self._format, text):  # Some of them may be drafts.
            self._answer.finish(cut=False)
        self._write_answer(text)
