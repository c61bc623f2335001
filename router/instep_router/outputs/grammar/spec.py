"""What decides an output's grammar, as a value that can be sent to the compiler's process."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instep_core.errors import InvalidRequestError, RequestTooLargeError
from instep_router.outputs.format import OutputFormat
from instep_router.outputs.grammar.arguments import arguments_grammar
from instep_router.outputs.grammar.harmony import HarmonyGrammar
from instep_router.outputs.grammar.lark import Rules
from instep_router.outputs.grammar.output import OutputGrammar
from instep_router.outputs.grammar.structures import checked_schema, compiled, structure_grammar
from instep_router.types.messages import Tool
from instep_router.types.output_spec import Structure, ToolUse


@dataclass(frozen=True, slots=True)
class GrammarSpec:
    """The input of one grammar compilation."""

    output_format: OutputFormat
    markers: dict[str, int]
    thinks: bool
    use: ToolUse
    structure: Structure | None

    @property
    def field(self) -> str:
        """The request field that an error in the whole grammar names."""
        return self.structure.field if self.structure else "tools"

    def write(self) -> str:
        """Checks it too, which may take any time."""
        use, structure, content = self.use, self.structure, None
        if structure:
            content = structure_grammar(structure)
            alone = compiled(structure.field, [content])
            if self.output_format == OutputFormat():
                return alone
        tools = [tool for tool in use.offered if use.name in (None, tool.name)]
        if structure or use.forced:
            tools = [replace(tool, strict=True) for tool in tools]
            _check_schemas(tools)
            grammars = self._writer().write(None if use.forced else content, tools)
            return compiled("tools" if tools else self.field, grammars)
        if (form := self.output_format.calls) and form.always_held:
            # A schema that cannot be enforced is a reason to refuse only if its tool is strict.
            with contextlib.suppress(InvalidRequestError, RequestTooLargeError):
                return self._free([replace(tool, strict=True) for tool in tools])
            with contextlib.suppress(InvalidRequestError, RequestTooLargeError):
                return self._free([self._strict_if_possible(tool) for tool in tools])
        return self._free(tools)

    def _writer(self) -> OutputGrammar:
        kind = HarmonyGrammar if self.output_format.harmony else OutputGrammar
        return kind(self.output_format, self.markers, self.thinks)

    def _free(self, tools: Sequence[Tool]) -> str:
        _check_schemas(tools)
        return compiled("tools", self._writer().write_free(tools))

    def _strict_if_possible(self, tool: Tool) -> Tool:
        assert self.output_format.calls is not None
        strict, rules = replace(tool, strict=True), Rules({})
        try:
            _check_schemas([strict])
            arguments = arguments_grammar(rules, self.output_format.calls, tool, held=True)
            compiled("tools", rules.grammars(arguments))
        except (InvalidRequestError, RequestTooLargeError):
            return tool
        return strict


def _check_schemas(tools: Sequence[Tool]) -> None:
    checked_schema("tools", {tool.name: tool.parameters for tool in tools if tool.strict})
