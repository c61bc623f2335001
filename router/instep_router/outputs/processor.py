"""Turns one choice's tokens into the parts of its output."""

from instep_core.messages import FinishReason
from instep_router.outputs.detokenizer import Detokenizer
from instep_router.outputs.parsing.parser import OutputParser
from instep_router.types.deltas import OutputDelta, OutputFinish


class OutputProcessor:
    """Detokenizes one choice's tokens, and parses them into reasoning, content and tool calls."""

    def __init__(self, text: Detokenizer, parser: OutputParser) -> None:
        self._text = text
        self._parser = parser

    @property
    def stopped(self) -> bool:
        """The output needs no more tokens."""
        return self._text.stopped or self._parser.done

    @property
    def stop_string(self) -> str | None:
        return self._parser.stop_string or self._text.stop_string

    def push(self, token: int) -> None:
        self._parser.push(self._text.push(token))

    def finish(self, reason: FinishReason) -> OutputFinish:
        """Releases what was held back, and returns the reason to report."""
        self._parser.push(self._text.finish())
        self._parser.finish(cut=reason == "length" and not self.stopped)
        if reason == "length" and not self.stopped:
            return "length"
        return "tool_calls" if self._parser.made_calls else "stop"

    def read(self) -> OutputDelta:
        """All that was gained since the last read."""
        return self._parser.read()
