"""Writes the grammar of tool calls, from the description of their format."""

from collections.abc import Sequence

from instep_router.outputs.grammar.arguments import arguments_grammar
from instep_router.outputs.grammar.lark import Rules, either
from instep_router.prompts.chat.formats.description import ID, INDEX, NAME, CallFormat, split_slots
from instep_router.types.messages import Tool

_SLOTS = {ID: "/[A-Za-z0-9_-]{1,32}/", INDEX: "/[0-9]{1,4}/"}


class CallRules:
    """The rules for calls to some tools. Those of strict tools are held to their schemas.

    Each method returns an expression in Lark.
    """

    def __init__(
        self, rules: Rules, form: CallFormat, tools: Sequence[Tool], one_call: bool
    ) -> None:
        self._rules, self._form = rules, form
        self._repeats = form.separator is not None and not one_call
        self._head = split_slots(form.start)[0]
        self.after_head = rules.rule(either(map(self._after_head, tools)))
        """One call, from its first slot on."""

    def after_opening(self) -> str:
        """What follows one opening marker, through the closing one."""
        rules, form = self._rules, self._form
        call = f"{rules.marker(self._head)} {self.after_head}"
        if form.shared and self._repeats:
            call += f" ({rules.marker(form.separator or '')} {call})*"
        return " ".join(
            [rules.marker(form.lead), call, *map(rules.marker, (form.trail, form.close))]
        )

    def all_calls(self) -> str:
        rules, form = self._rules, self._form
        opening, rest = rules.marker(form.open), rules.rule(self.after_opening())
        calls = rest if form.implied else f"{opening} {rest}"
        if self._repeats and not form.shared:
            calls += f" ({rules.marker(form.separator or '')} {opening} {rest})*"
        return f"{rules.optional(form.before)} {calls} {rules.optional(form.after)}"

    def _after_head(self, tool: Tool) -> str:
        form = self._form
        arguments = arguments_grammar(self._rules, form, tool, held=tool.strict)
        start = form.start.removeprefix(self._head)
        return f"{self._fixed(start, tool)} {arguments} {self._fixed(form.end, tool)}"

    def _fixed(self, text: str, tool: Tool) -> str:
        pieces = split_slots(text.replace(NAME, tool.name))
        return " ".join(_SLOTS.get(piece) or self._rules.marker(piece) for piece in pieces)
