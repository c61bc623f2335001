"""Writes the grammar of a whole output: reasoning, then tool calls or structured content."""

from collections.abc import Mapping, Sequence

from instep_router.outputs.dialects import CallFormat
from instep_router.outputs.format import OutputFormat
from instep_router.outputs.grammar.arguments import arguments_grammar
from instep_router.outputs.grammar.lark import ANY, Rules, either, regex, without
from instep_router.outputs.grammar.structures import Grammar, literal
from instep_router.outputs.parsing.calls import name_member
from instep_router.outputs.parsing.xml_arguments import FUNCTION_END
from instep_router.types.messages import Tool


class OutputGrammar:
    """Writes the llguidance grammar of one choice's output.

    Each private method returns an expression in Lark, and adds the rules that it needs.
    """

    def __init__(self, output_format: OutputFormat, special_markers: Mapping[str, int]) -> None:
        self._format = output_format
        self._rules = Rules(special_markers)

    def write(self, content: Grammar | None, tools: Sequence[Tool], thinks: bool) -> list[Grammar]:
        """The output is `content` or calls to `tools`, after reasoning if it `thinks`."""
        if content and not tools and not thinks:
            return [content]
        bodies = [self._rules.embed(content)] if content else []
        if tools and self._format.calls:
            bodies.append(self._calls(self._format.calls, tools))
        return self._rules.grammars(f"{self._reasoning() if thinks else ''} {either(bodies)}")

    def write_free(self, tools: Sequence[Tool]) -> list[Grammar]:
        """The output is any text, but a call that it opens is whole, and valid if it is strict."""
        rules, form = self._rules, self._format.calls
        assert form is not None
        text = rules.terminal("/(?s:.+)/")

        def after(trigger: str) -> str:
            return rules.rule(f"{ANY} {trigger}", "[lazy]")

        pieces = [
            f"{text}? {rules.marker(marker)}" for marker in rules.special if marker != form.open
        ]
        if form.open:
            call = rules.rule(either(self._call(form, tool, tool.strict) for tool in tools))
            rest = self._after_opening(form, call)
            pieces.append(f"{after(literal(form.open))} {rest}")
            if form.open in rules.special:
                pieces.append(f"{text}? {rules.marker(form.open)} {rest}")
            if form.head in form.openings:
                pieces.append(f"{after(literal(form.head))} {call}")
        else:
            key = literal(f', "{form.arguments_key}": ')
            for tool in (tool for tool in tools if tool.strict):
                arguments = arguments_grammar(rules, form, tool, held=True)
                pieces.append(f'{after(regex(name_member(tool.name)))} {key} {arguments} "}}"')
        return rules.grammars(f"{either(pieces)}* {text}?")

    def _reasoning(self) -> str:
        form = self._format.reasoning
        assert form is not None
        rest = rf"{self._rules.text_then(without(form.close), form.close)} /\n{{1,2}}/?"
        if self._format.reasoning_open:
            return rest
        return f"({self._rules.marker(form.open)} {rest})?"

    def _calls(self, form: CallFormat, tools: Sequence[Tool]) -> str:
        rules = self._rules
        call = rules.rule(either(self._call(form, tool, True) for tool in tools))
        block = rules.rule(f"{rules.marker(form.open)} {self._after_opening(form, call)}")
        if self._format.one_call or form.listed or not form.open:
            return block
        return f"{block} ({rules.marker(form.padding)} {block})*"

    def _after_opening(self, form: CallFormat, call: str) -> str:
        marker = self._rules.marker
        if form.listed:
            more = "" if self._format.one_call else f'(", " {call})*'
            return f'"[" {call} {more} "]" {marker(form.close)}'
        opening = form.padding + (form.head if form.syntax == "xml" else "")
        return f"{marker(opening)} {call} {marker(form.padding + form.close)}"

    def _call(self, form: CallFormat, tool: Tool, held: bool) -> str:
        """In XML, from the tool's name on."""
        head, tail = {
            "json": (f'{{"name": "{tool.name}", "{form.arguments_key}": ', "}"),
            "xml": (f"{tool.name}>\n", FUNCTION_END),
            "python": (f"{tool.name}(", ")"),
            "raw_python": (f"{tool.name}(", ")"),
            "gemma": (f"{form.head}{tool.name}{{", "}"),
        }[form.syntax]
        arguments = arguments_grammar(self._rules, form, tool, held=held)
        return f"{literal(head)} {arguments} {literal(tail)}"
