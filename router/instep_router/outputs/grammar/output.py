"""Writes the grammar of a whole output: reasoning, then tool calls or structured content."""

import re
from collections.abc import Mapping, Sequence

from instep_router.outputs.format import OutputFormat
from instep_router.outputs.grammar.arguments import arguments_grammar
from instep_router.outputs.grammar.calls import CallRules
from instep_router.outputs.grammar.lark import ANY, Rules, either, regex, without
from instep_router.outputs.grammar.structures import Grammar, literal
from instep_router.outputs.parsing.calls import name_member
from instep_router.prompts.chat.formats.description import NAME, CallFormat
from instep_router.prompts.chat.formats.known import LLAMA_CALL_TAG
from instep_router.types.messages import Tool


class OutputGrammar:
    """Writes the llguidance grammar of one choice's output. Strict tools are held to their schemas.

    Each private method returns an expression in Lark, and adds the rules that it needs.
    """

    def __init__(
        self, output_format: OutputFormat, markers: Mapping[str, int], thinks: bool
    ) -> None:
        """`markers` are special tokens. Unless the model `thinks`, the prompt has ended that."""
        self._format = output_format
        self._rules = Rules(markers)
        self._thinks = thinks

    def write(self, content: Grammar | None, tools: Sequence[Tool]) -> list[Grammar]:
        """The output is `content` or calls to `tools`, after any reasoning."""
        rules, opening = self._rules, self._content_opening()
        if content and not (tools or self._thinks or opening):
            return [content]
        bodies = [f"{opening} {rules.embed(content)}"] if content else []
        if tools and (form := self._format.calls):
            closings = () if self._format.structured else self._format.content.closings
            calls = CallRules(rules, form, tools, self._format.one_call).all_calls()
            bodies.append(f"{calls} {rules.optional(''.join(closings[-1:]))}")
        return rules.grammars(f"{self._reasoning()} {either(bodies)}")

    def write_free(self, tools: Sequence[Tool]) -> list[Grammar]:
        """The output is any text, but a call that it opens is whole."""
        rules, form = self._rules, self._format.calls
        assert form is not None
        reasoning, content = self._format.reasoning, self._format.content
        start, markers = "", [*content.closings, LLAMA_CALL_TAG]
        if form.open:
            calls = CallRules(rules, form, tools, self._format.one_call)
            rest = rules.rule(calls.after_opening())
            pieces = [f"{self._through(text)} {rest}" for text in (form.open, *form.other_opens)]
            if form.head in form.openings:
                pieces.append(f"{self._through(form.head)} {calls.after_head}")
            if form.implied and not self._format.content_open:
                text = self._content_opening()
                start = f"{self._reasoning()} {either([rest, text])}"
        elif form.keys:
            pieces = [self._from_name(form, tool) for tool in tools if tool.strict]
        else:  # With no marker, whatever starts as a call does is one.
            only_calls = CallRules(rules, form, tools, self._format.one_call).all_calls()
            text = regex(rf"[^\s{re.escape(form.head[0])}](?s:.*)")
            return rules.grammars(f"{self._reasoning()} {either([only_calls, text])}?")
        if not start:
            markers.append(content.open)
            markers += (reasoning.open, reasoning.close, reasoning.channel) if reasoning else ()
        pieces += filter(None, map(self._through_special, markers))
        repeated = f"{either(pieces)}*" if pieces else ""
        return rules.grammars(f"{start} {repeated} {self._text()}?")

    def _text(self) -> str:
        return self._rules.terminal("/(?s:.+)/")

    def _through(self, marker: str) -> str:
        """Any text up to the first `marker`, whether that is spelled out or has special tokens."""
        spelled = self._rules.rule(f"{ANY} {literal(marker)}", "[lazy]")
        return either(filter(None, (spelled, self._through_special(marker))))

    def _through_special(self, marker: str) -> str:
        _, special, rest = self._rules.split_at_special(marker)
        return special and f"{self._text()}? {self._rules.marker(special + rest)}"

    def _from_name(self, form: CallFormat, tool: Tool) -> str:
        """With no marker to wait for, a JSON call is held from its name on."""
        assert form.keys is not None
        rules, trigger = self._rules, regex(name_member(form.keys, tool.name))
        after_name = form.start.partition(f'{NAME}"')[2]
        arguments = arguments_grammar(rules, form, tool, held=True)
        through_name = rules.rule(f"{ANY} {trigger}", "[lazy]")
        return f"{through_name} {rules.marker(after_name)} {arguments} {rules.marker(form.end)}"

    def _content_opening(self) -> str:
        opening = "" if self._format.content_open else self._format.content.open
        return opening and f'" "? {self._rules.marker(opening)}'

    def _reasoning(self) -> str:
        rules, form = self._rules, self._format.reasoning
        if form is None or not self._thinks:
            return ""
        rest = rf"{rules.text_then(without(form.close), form.close)} /\n{{1,2}}/?"
        if self._format.reasoning_open:
            return rest
        return f"({rules.optional(form.before)} {rules.marker(form.open)} {rest})?"
