"""Writes the grammar of gpt-oss's output, which is a series of messages."""

from collections.abc import Sequence

from instep_router.outputs.grammar.arguments import arguments_grammar
from instep_router.outputs.grammar.lark import either, without
from instep_router.outputs.grammar.output import OutputGrammar
from instep_router.outputs.grammar.structures import Grammar
from instep_router.prompts.chat.formats.known import Harmony
from instep_router.types.messages import Tool


class HarmonyGrammar(OutputGrammar):
    """The grammar of one choice's messages: any analysis, and then a call or the final text."""

    def write(self, content: Grammar | None, tools: Sequence[Tool]) -> list[Grammar]:
        if content and self._format.content_open:
            return [content]
        bodies = [self._final(self._rules.embed(content))] if content else []
        calls = [self._call(tools)] if tools else []
        return self._rules.grammars(f"{self._reasoning()} {either(bodies + calls)}")

    def write_free(self, tools: Sequence[Tool]) -> list[Grammar]:
        rules = self._rules
        text = rules.terminal(without(*Harmony.MARKERS))
        if self._format.content_open:
            return rules.grammars(text)
        preamble = f"{self._header('commentary')} {self._rest_of_message()}"
        last = either([self._final(text), self._call(tools)])
        return rules.grammars(f"{self._reasoning()} ({preamble})? {last}")

    def _reasoning(self) -> str:
        if self._format.reasoning_open:
            return self._rest_of_message()
        return f"({self._header('analysis')} {self._rest_of_message()})?"

    def _header(self, channel: str) -> str:
        return self._rules.marker(f"{Harmony.CHANNEL}{channel}{Harmony.MESSAGE}")

    def _rest_of_message(self) -> str:
        return self._rules.text_then(without(*Harmony.MARKERS), Harmony.END + Harmony.NEXT)

    def _final(self, body: str) -> str:
        rules = self._rules
        channel, message = rules.marker(f"{Harmony.CHANNEL}final"), rules.marker(Harmony.MESSAGE)
        return f"{channel} {self._content_type()} {message} {body}"

    def _content_type(self) -> str:
        return f'(" " {self._rules.optional(Harmony.CONSTRAIN)} "json")?'

    def _call(self, tools: Sequence[Tool]) -> str:
        """The recipient stands before or after the channel."""
        rules, form = self._rules, self._format.calls
        assert form is not None
        channel = rules.marker(f"{Harmony.CHANNEL}commentary")
        header_end = rules.rule(f"{self._content_type()} {rules.marker(Harmony.MESSAGE)}")
        options = []
        for tool in tools:
            recipient = rules.marker(f" {Harmony.RECIPIENT}{tool.name}")
            header = either([f"{channel} {recipient}", f"{recipient} {channel}"])
            arguments = arguments_grammar(rules, form, tool, held=tool.strict)
            options.append(f"{header} {header_end} {arguments}")
        return rules.rule(either(options))
