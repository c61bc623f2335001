"""Writes the grammar of a whole reply: reasoning, then tool calls or structured content."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from instep_core.errors import InvalidRequestError, RequestTooLargeError
from instep_router.replies import parameters
from instep_router.replies.calls import XML_VALUE_END
from instep_router.replies.dialects import GEMMA_QUOTE, CallFormat
from instep_router.replies.parser import ReplyLayout
from instep_router.replies.structures import Grammar, literal, schema_grammar
from instep_router.text.messages import Tool

_MOST_EMBEDDED = 1024 * 1024
_ANY_TEXT = "/(?s:.*)/"
_PLAIN_KEY = re.compile(r"[\w.$@-]+")
_WHOLE_OBJECT_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const")


class ReplyGrammar:
    """Each method returns an expression in Lark, and adds the rules that it needs."""

    def __init__(self, layout: ReplyLayout, special_markers: Mapping[str, int]) -> None:
        self._layout = layout
        self._special = special_markers
        self._rules: list[str] = []
        self._embedded: list[Grammar] = []
        self._embedded_size = 0

    def write(self, content: Grammar | None, tools: Sequence[Tool], thinks: bool) -> list[Grammar]:
        """The reply is `content` or calls to `tools`, after reasoning if it `thinks`."""
        if content and not tools and not thinks:
            return [content]
        bodies = [self._embed(content)] if content else []
        if tools and self._layout.calls:
            bodies.append(self._calls(self._layout.calls, tools))
        start = f"start: {self._reasoning() if thinks else ''} ({' | '.join(bodies)})"
        return [{"lark_grammar": "\n".join([start, *self._rules])}, *self._embedded]

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _embed(self, grammar: Grammar) -> str:
        self._embedded_size += len(json.dumps(grammar, ensure_ascii=False))
        if self._embedded_size > _MOST_EMBEDDED:
            raise RequestTooLargeError(
                f"The tools' schemas come to more than {_MOST_EMBEDDED} characters once each "
                "parameter has its own copy of the definitions. Use fewer or smaller ones.",
                "tools",
            )
        name = f"part{len(self._embedded)}"
        self._embedded.append(grammar | {"name": name})
        return f"@{name}"

    def _marker(self, text: str) -> str:
        for spelling, token in self._special.items():
            if spelling in text:
                before, _, after = text.partition(spelling)
                return f"{self._marker(before)} <[{token}]> {self._marker(after)}"
        return literal(text) if text else ""

    def _text_through(self, end: str) -> str:
        """Any text, and the first `end` after it."""
        if end in self._special:
            spelled = f"{_ANY_TEXT} {literal(end)} {_ANY_TEXT}"
            name = f"TEXT{len(self._rules)}"
            self._rules.append(f"{name}: {_ANY_TEXT} & ~({spelled})")
            return f"{name} {self._marker(end)}"
        return self._rule(f"{_ANY_TEXT} {literal(end)}", "[lazy]")

    def _reasoning(self) -> str:
        form = self._layout.reasoning
        assert form is not None
        rest = rf"{self._text_through(form.close)} /\n{{1,2}}/?"
        return rest if self._layout.reasoning_open else f"({self._marker(form.open)} {rest})?"

    def _calls(self, form: CallFormat, tools: Sequence[Tool]) -> str:
        call = self._rule(" | ".join(self._call(form, tool) for tool in tools))
        opening, closing = map(self._marker, (form.open + form.padding, form.padding + form.close))
        several = not self._layout.one_call and form.open
        if form.listed:
            more = f'(", " {call})*' if several else ""
            return f'{opening} "[" {call} {more} "]" {closing}'
        block = self._rule(f"{opening} {call} {closing}")
        return f"{block} ({self._marker(form.padding)} {block})*" if several else block

    def _call(self, form: CallFormat, tool: Tool) -> str:
        if form.syntax == "json":
            schema = {**tool.parameters, "type": "object"} if tool.parameters else _no_arguments()
            head = f'{{"name": "{tool.name}", "{form.arguments_key}": '
            return f'{literal(head)} {self._embed(schema_grammar(schema))} "}}"'
        head, separator, tail = {
            "xml": (f"<function={tool.name}>\n", "", "</function>"),
            "python": (f"{tool.name}(", ", ", ")"),
            "gemma": (f"call:{tool.name}{{", ",", "}"),
        }[form.syntax]
        return f"{literal(head)} {self._arguments(form, tool, separator)} {literal(tail)}"

    def _arguments(self, form: CallFormat, tool: Tool, separator: str) -> str:
        """In the schema's order, with separators between those that are present."""
        schemas, required = _listed_arguments(tool)
        comma = self._marker(separator)
        first = later = '""'  # What may follow if no argument came before, and if one did.
        for key, schema in reversed(schemas.items()):
            argument = self._rule(f"{self._argument(form, key, schema, tool)} {later}")
            if key in required:
                first, later = argument, self._rule(f"{comma} {argument}")
            else:
                first = self._rule(f"{argument} | {first}")
                later = self._rule(f"{comma} {argument} | {later}")
        return first

    def _argument(self, form: CallFormat, key: str, schema: Any, tool: Tool) -> str:
        choices = " | ".join(map(literal, parameters.text_choices(schema)))
        any_text = parameters.is_any(schema, "string")
        if form.syntax == "xml":
            head = literal(f"<parameter={key}>\n")
            if any_text:
                return rf'{head} {self._text_through(XML_VALUE_END)} "\n"'
            tail = literal(f"\n{XML_VALUE_END}\n")
            return f"{head} ({choices or self._value(schema, tool)}) {tail}"
        name = key if _PLAIN_KEY.fullmatch(key) else json.dumps(key, ensure_ascii=False)
        head = literal(name + ("=" if form.syntax == "python" else ":"))
        if form.syntax == "gemma" and (any_text or choices):
            quote = self._marker(GEMMA_QUOTE)
            rest = self._text_through(GEMMA_QUOTE) if any_text else f"({choices}) {quote}"
            return f"{head} {quote} {rest}"
        spellings = _python_spellings(schema) if form.syntax == "python" else []
        return f"{head} ({' | '.join([self._value(schema, tool), *spellings])})"

    def _value(self, schema: Any, tool: Tool) -> str:
        whole = dict(schema) if isinstance(schema, Mapping) else {"allOf": [schema]}
        if '"$ref"' in json.dumps(schema):
            root = tool.parameters or {}
            whole |= {key: root[key] for key in ("$defs", "definitions") if key in root}
        return self._embed(schema_grammar(whole))


def _python_spellings(schema: Any) -> list[str]:
    """Where Python differs from JSON in the commonest kinds of argument."""
    if parameters.is_any(schema, "string"):
        return [r"/'([^'\\\n]|\\['\\nrt])*'/"]
    if parameters.is_any(schema, "boolean"):
        return ['"True"', '"False"']
    return [literal(repr(text)) for text in parameters.text_choices(schema) if text.isprintable()]


def _no_arguments() -> dict[str, Any]:
    return {"type": "object", "additionalProperties": False}


def _listed_arguments(tool: Tool) -> tuple[dict[str, Any], list[Any]]:
    schema = tool.parameters or {}
    schemas, required = parameters.properties(tool), schema.get("required", [])
    if used := [keyword for keyword in _WHOLE_OBJECT_KEYWORDS if keyword in schema]:
        raise InvalidRequestError(
            f"The parameters of {tool.name!r} have {used[0]} at their top, which cannot be "
            "enforced in this model's format of calls. List them under properties.",
            "tools",
        )
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise InvalidRequestError(
            f"required in the parameters of {tool.name!r} is not a list of names.", "tools"
        )
    return schemas | {key: {} for key in required if key not in schemas}, required
