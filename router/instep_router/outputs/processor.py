"""Turns one choice's tokens into the parts of its output."""

from instep_core.messages import FinishReason
from instep_router.outputs.detokenizer import Detokenizer
from instep_router.outputs.parsing.parser import OutputParser
from instep_router.types.deltas import OutputDelta, OutputFinish


class OutputProcessor:
    """Detokenizes one choice's tokens, and parses them into reasoning, content and tool calls."""

    def __init__(
        self,
        text: Detokenizer,
        parser: OutputParser,
        *,
        min_tokens: int = 0,
        include_stop: bool = False,
    ) -> None:
        self._text = text
        self._parser = parser
        self._include_stop = include_stop
        self._until_armed = min_tokens
        """How many more tokens come before one can complete a stop string."""
        text.matcher.armed = parser.matcher.armed = not min_tokens

    @property
    def stopped(self) -> bool:
        """The output needs no more tokens."""
        return self._text.stopped or self._parser.done

    @property
    def stop_string(self) -> str | None:
        return self._parser.stop_string or self._text.stop_string

    def push(self, token: int) -> None:
        self._parser.push(self._text.push(token))
        if self._until_armed:
            self._until_armed -= 1
            self._text.matcher.armed = self._parser.matcher.armed = not self._until_armed

    def push_stop_token(self, token: int) -> None:
        """The token that ends the output. Like a stop string, it is text only if asked for."""
        if self._include_stop:
            self.push(token)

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
