"""What decides an output's grammar, as a value that can be sent to the compiler's process."""

from dataclasses import dataclass

from instep_router.outputs.format import OutputFormat
from instep_router.outputs.grammar.output import OutputGrammar
from instep_router.outputs.grammar.structures import checked_schema, compiled, structure_grammar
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
        free = not (structure or use.forced)
        held = [tool for tool in tools if tool.strict or not free]
        checked_schema("tools", {tool.name: tool.parameters for tool in held})
        writer = OutputGrammar(self.output_format, self.markers)
        if free:
            grammars = writer.write_free(tools)
        else:
            grammars = writer.write(None if use.forced else content, tools, self.thinks)
        return compiled("tools" if tools else self.field, grammars)
