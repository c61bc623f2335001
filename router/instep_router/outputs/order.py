"""All that decides one reply's grammar, as a value that another process can be sent."""

from dataclasses import dataclass

from instep_router.outputs.grammars import ReplyGrammar
from instep_router.outputs.layout import ReplyLayout
from instep_router.outputs.structures import checked_schema, compiled, structure_grammar
from instep_router.types.output_spec import Structure, ToolUse


@dataclass(frozen=True, slots=True)
class GrammarOrder:
    layout: ReplyLayout
    markers: dict[str, int]
    thinks: bool
    use: ToolUse
    structure: Structure | None

    @property
    def field(self) -> str:
        """What to blame for a failure of the whole."""
        return self.structure.field if self.structure else "tools"

    def write(self) -> str:
        """Checks it too, which may take any time."""
        use, structure, content = self.use, self.structure, None
        if structure:
            content = structure_grammar(structure)
            alone = compiled(structure.field, [content])
            if self.layout == ReplyLayout():
                return alone
        tools = [tool for tool in use.offered if use.name in (None, tool.name)]
        free = not (structure or use.forced)
        held = [tool for tool in tools if tool.strict or not free]
        checked_schema("tools", {tool.name: tool.parameters for tool in held})
        writer = ReplyGrammar(self.layout, self.markers)
        if free:
            grammars = writer.write_free(tools)
        else:
            grammars = writer.write(None if use.forced else content, tools, self.thinks)
        return compiled("tools" if tools else self.field, grammars)
