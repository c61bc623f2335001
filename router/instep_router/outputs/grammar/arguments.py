"""Writes the grammar of a call's arguments, in the notation that the model was trained on."""

import json
import re
from collections.abc import Callable

from instep_core.errors import InvalidRequestError
from instep_router.outputs.grammar.lark import Rules, either, without
from instep_router.outputs.grammar.notation import (
    WHOLE_OBJECT_KEYWORDS,
    Notation,
    text_terminals,
    types_of,
    word_literals,
)
from instep_router.outputs.grammar.schemas import simplified
from instep_router.outputs.grammar.structures import compiled, literal, schema_grammar
from instep_router.outputs.grammar.tags import Tags
from instep_router.outputs.parameters import Branch, Schema, TooManyBranchesError, branches
from instep_router.prompts.chat.formats.description import GEMMA_QUOTE, CallFormat
from instep_router.types.messages import Tool

_PLAIN_KEY = re.compile(r"[\w.$@-]+( [\w.$@-]+)*")
_ANY_KEY = r"/[A-Za-z0-9_.$@-]+/"
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def arguments_grammar(rules: Rules, form: CallFormat, tool: Tool, *, held: bool) -> str:
    """Unless they are `held` to the tool's schema, the arguments only follow the notation."""
    schema: Schema = {"type": "object"}
    if held:
        schema = simplified({**tool.parameters, **schema}) if tool.parameters else _NO_ARGUMENTS
    if form.syntax == "json":
        return rules.embed(schema_grammar(schema, free_spacing=form.free_spacing))
    if form.tags:
        members = _members(Tags(rules, schema, form.tags), tool, schema, held)
        return f"{members} {rules.optional(form.tags.empty)}"
    kinds: dict[str, tuple[str, Callable[[Rules, Schema], Notation], str]] = {
        "python": ('"("', _Python, '")"'),
        "raw_python": ('"("', _RawPython, '")"'),
        "gemma": ('"{"', _Gemma, '"}"'),
    }
    opening, kind, closing = kinds[form.syntax]
    return f"{opening} {_members(kind(rules, schema), tool, schema, held)} {closing}"


def _members(notation: Notation, tool: Tool, schema: Schema, held: bool) -> str:
    if not held:
        return notation.any_members()
    compiled("tools", [schema_grammar(schema)])  # Refuses the keywords that nothing enforces.
    try:
        options = branches(schema, schema)
        for keyword in WHOLE_OBJECT_KEYWORDS:
            if any(option.values(keyword) for option in options):
                raise InvalidRequestError(
                    f"The parameters of {tool.name!r} have {keyword} at their top, which cannot "
                    "be enforced in this model's format of calls. List them under properties.",
                    "tools",
                )
        return either(notation.members(option) for option in options if "object" in option.types)
    except TooManyBranchesError:
        raise InvalidRequestError(
            f"The parameters of {tool.name!r} have too many alternatives to be enforced in this "
            "model's format of calls. Simplify them.",
            "tools",
        ) from None


def _plain_key(key: str | None, equals: str) -> str:
    if key is None:
        return f"{_ANY_KEY} {literal(equals)}"
    return literal((key if _PLAIN_KEY.fullmatch(key) else literal(key)) + equals)


class _Python(Notation):
    separator = ", "
    any_string = r"/'([^'\\\n]|\\['\\nrt])*'/"

    def _member(self, key: str | None, schema: Schema, options: list[Branch]) -> str:
        found = [self._json(schema, types_of(options)), *word_literals(options)]
        if any(option.any_text for option in options):
            found.append(self.any_string)
        elif texts := text_terminals(options, r"/[^'\\\n]*/"):
            quote = literal("'")
            found.append(self._rules.terminal(f"{quote} {either(texts)} {quote}"))
        return f"{_plain_key(key, '=')} {either(found)}"


class _RawPython(_Python):
    any_string = "/'[^']*'/"


class _Gemma(Notation):
    separator = ","

    def __init__(self, rules: Rules, root: Schema) -> None:
        super().__init__(rules, root)
        self._written: dict[str, str] = {}

    def _member(self, key: str | None, schema: Schema, options: list[Branch]) -> str:
        return f"{_plain_key(key, ':')} {self._value(schema, options)}"

    def _value(self, schema: Schema, options: list[Branch]) -> str:
        text = json.dumps(schema)
        if text not in self._written:
            self._written[text] = self._rules.new_name()  # First, since it may refer to itself.
            self._rules.define(self._written[text], either(self._spellings(schema, options)))
        return self._written[text]

    def _spellings(self, schema: Schema, options: list[Branch]) -> list[str]:
        rules, types = self._rules, types_of(options)
        found = word_literals(options)
        if texts := text_terminals(options, without(GEMMA_QUOTE)):
            rest = rules.text_then(either(texts), GEMMA_QUOTE)
            found.append(f"{rules.marker(GEMMA_QUOTE)} {rest}")
        as_json = types & {"integer", "number"}
        for name, write in (("array", self._array), ("object", self._object)):
            written = [write(option) for option in options if name in option.types]
            if None in written:  # The parser reads JSON too.
                as_json.add(name)
            else:
                found += filter(None, written)
        return [*found, self._json(schema, as_json)] if as_json else found

    def _array(self, option: Branch) -> str | None:
        if (items := self._items(option)) is None:
            return None
        schema, options, least, most = items
        if most == 0:
            return '"[" "]"'
        item = self._value(schema, options)
        count = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f'("," {item}){{{count}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, option: Branch) -> str | None:
        members = self._object_members(option)
        return members and f'"{{" {members} "}}"'
