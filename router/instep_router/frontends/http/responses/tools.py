"""The API's kinds of tools, which the model sees as one flat list of functions."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PlainValidator, SerializeAsAny

from instep_core.errors import InvalidRequestError, quote
from instep_router.frontends.http.responses.grammars import grammar_pattern
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, Json, OpenObject
from instep_router.limits.validation import check_count
from instep_router.types.messages import Tool
from instep_router.types.output_spec import MAX_TOOLS, ToolUse

_INPUT = "input"
"""The one parameter that carries a custom tool's text."""
# The beginnings of the types whose meaning is built into OpenAI's models or servers.
HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "computer"),
    *("local_shell", "shell", "apply_patch", "tool_search", "programmatic_tool_calling"),
)


class ToolEntry(OpenObject):
    """The base of every entry of `tools`. A bare one is a hosted tool, which is skipped."""

    type: str


class _Named(ToolEntry):
    name: str
    description: str | None = None


class _Function(_Named):
    parameters: Json | None = None
    strict: bool = False


class _Format(OpenObject):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _Custom(_Named):
    format: _Format | None = None


def _read_tool(given: Any) -> ToolEntry:
    match given:
        case {"type": "function", "function": dict(function)}:  # As a chat spells it.
            return _Function.model_validate(function | {"type": "function"})
        case {"type": str(kind)} if kind in KINDS or kind.startswith(HOSTED):
            return KINDS.get(kind, ToolEntry).model_validate(given)
        case dict():
            found = quote(given.get("type"))
            raise FieldError(f"is {found}; expected one of {', '.join(KINDS)}.", "type")
    raise FieldError(f"is {quote(given)}; expected an object.")


AnyTool = Annotated[SerializeAsAny[ToolEntry], PlainValidator(_read_tool)]


class _Namespace(_Named):
    description: str = ""
    tools: Array[AnyTool] = Field(default_factory=list)


KINDS: dict[str, type[ToolEntry]] = {
    "function": _Function,
    "custom": _Custom,
    "namespace": _Namespace,
}


class Offered(NamedTuple):
    """A tool as the caller knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False
    path: str = "tools"
    """Its place in the request."""

    @property
    def flat(self) -> str:
        return flat_name(self.name, self.namespace)


class Toolbox:
    """A request's tools and `tool_choice`, with the way back from the names that the model sees."""

    def __init__(
        self, lists: Iterable[tuple[str, Sequence[ToolEntry]]], choice: Any, *, parallel: bool
    ) -> None:
        """Each list comes with its path. A tool of a later list replaces one of the same name."""
        found: list[tuple[Offered, _Named, str]] = []
        for path, entries in lists:
            added = list(_leaves(entries, path, None))
            names = {offered.flat for offered, _, _ in added}
            found = [leaf for leaf in found if leaf[0].flat not in names] + added
            check_count("tools", len(found), MAX_TOOLS, "functions")
        self.offered = [offered for offered, _, _ in found]
        tools = tuple(_function(*leaf) for leaf in found)
        self._by_name = {one.flat: one for one in self.offered}
        match choice:
            case "none" | "auto" | "required":
                self.use = ToolUse(tools, choice, parallel=parallel)
            case {"type": "function" | "custom", "name": str()}:
                self.use = ToolUse(tools, "required", self._chosen(choice)[0])
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(few)}:
                check_count("tool_choice.tools", len(few), MAX_TOOLS)
                allowed = tuple(name for one in few for name in self._chosen(one))
                self.use = ToolUse(tools, mode, parallel=parallel, allowed=allowed)
            case _:
                raise _bad_choice(choice)

    def find(self, flat: str) -> Offered:
        return self._by_name.get(flat) or Offered(flat)

    def _chosen(self, choice: Any) -> list[str]:
        match choice:
            case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
                return [flat_name(name, namespace)]
            case {"type": "function" | "custom", "name": str(name)}:
                inner = [flat for flat, one in self._by_name.items() if one.name == name]
                return inner if len(inner) == 1 else [name]
            case {"type": "namespace", "name": str(name)}:
                return [flat for flat, one in self._by_name.items() if one.namespace == name]
            case {"type": str(kind)} if kind.startswith(HOSTED):
                return []
        raise _bad_choice(choice)


def shown_tools(entries: Sequence[ToolEntry]) -> list[Json]:
    """As a response repeats them: without those that were skipped."""
    return [
        entry.model_dump(exclude={"tools"}, exclude_none=True)
        | ({"tools": shown_tools(entry.tools)} if isinstance(entry, _Namespace) else {})
        for entry in entries
        if isinstance(entry, _Named)
    ]


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({_INPUT: text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The arguments themselves if the model wrote more than a text, so that nothing is lost."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(arguments):
            case dict(members) if len(members) == 1:
                if isinstance(text := members.popitem()[1], str):
                    # JSON can escape a lone surrogate, which UTF-8 cannot hold.
                    return text.encode(errors="replace").decode()
    return arguments


def _leaves(
    entries: Sequence[ToolEntry], path: str, namespace: _Namespace | None
) -> Iterator[tuple[Offered, _Named, str]]:
    """Each tool with its preface. A namespace's description is the preface of its first tool."""
    preface = namespace.description if namespace else ""
    for index, entry in enumerate(entries):
        here = f"{path}[{index}]"
        if isinstance(entry, _Namespace):
            if namespace:
                raise InvalidRequestError(f"{here} is a namespace inside a namespace.", here)
            yield from _leaves(entry.tools, f"{here}.tools", entry)
        elif isinstance(entry, _Named):
            within = namespace.name if namespace else None
            yield Offered(entry.name, within, isinstance(entry, _Custom), here), entry, preface
            preface = ""


def _function(offered: Offered, entry: _Named, preface: str) -> Tool:
    name = offered.flat
    description = "\n\n".join(filter(None, (preface, entry.description))) or None
    if isinstance(entry, _Function):
        return Tool(name, description, entry.parameters, entry.strict, wrapped=False)
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if isinstance(entry, _Custom) and (form := entry.format) and form.type == "grammar":
        if not (form.syntax and form.definition):
            field = f"{offered.path}.format"
            raise InvalidRequestError(f"{field} needs a syntax and a definition.", field)
        text["description"] += f" It must match this {form.syntax} grammar:\n{form.definition}"
        if pattern := grammar_pattern(form.syntax, form.definition):
            text["pattern"] = pattern
    schema = {
        "type": "object",
        "properties": {_INPUT: text},
        "required": [_INPUT],
        "additionalProperties": False,
    }
    return Tool(name, description, schema, strict="pattern" in text, wrapped=False)


def _bad_choice(choice: Any) -> InvalidRequestError:
    return InvalidRequestError(
        f'tool_choice has {quote(choice)}; expected "none", "auto", "required", '
        '{"type": "function" or "custom", "name": "..."} or {"type": "allowed_tools", "mode": '
        '"auto" or "required", "tools": [...]}. This server has no hosted tools.',
        "tool_choice",
    )
