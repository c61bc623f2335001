"""Writes the grammar of a call's arguments, in the notation that the model was trained on."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from instep_core.errors import InvalidRequestError
from instep_router.outputs import patterns
from instep_router.outputs.dialects import GEMMA_QUOTE, CallFormat
from instep_router.outputs.grammar.lark import NOTHING, Rules, either, regex, without
from instep_router.outputs.grammar.schemas import simplified, standalone
from instep_router.outputs.grammar.structures import compiled, literal, schema_grammar
from instep_router.outputs.parameters import (
    Branch,
    Schema,
    TooManyBranchesError,
    branches,
)
from instep_router.outputs.parsing.xml_arguments import VALUE_END, VALUE_START, WORDS
from instep_router.types.messages import Tool

_PLAIN_KEY = re.compile(r"[\w.$@-]+( [\w.$@-]+)*")
_ANY_KEY = r"/[A-Za-z0-9_.$@-]+/"
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_NEWLINE = literal("\n")
_MAX_UNORDERED = 64  # A rule's parameter has a bit for each member.
_WHOLE_OBJECT_KEYWORDS = ("enum", "const", "minProperties", "maxProperties")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def arguments_grammar(rules: Rules, form: CallFormat, tool: Tool, *, held: bool) -> str:
    """Unless they are `held` to the tool's schema, the arguments only follow the notation."""
    schema: Schema = {"type": "object"}
    if held:
        schema = simplified({**tool.parameters, **schema}) if tool.parameters else _NO_ARGUMENTS
    if form.syntax == "json":
        return rules.embed(schema_grammar(schema))
    kinds: dict[str, Callable[[Rules, Schema], _Notation]] = {
        "xml": _Xml,
        "python": _Python,
        "raw_python": _RawPython,
        "gemma": _Gemma,
    }
    notation = kinds[form.syntax](rules, schema)
    if not held:
        return notation.any_members()
    compiled("tools", [schema_grammar(schema)])  # Refuses the keywords that nothing enforces.
    try:
        options = branches(schema, schema)
        for keyword in _WHOLE_OBJECT_KEYWORDS:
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


def _texts(options: Sequence[Branch], within: str) -> list[str]:
    """Terminal expressions for the strings that a schema allows, and `within` does too.

    Each is one flat intersection, since the lexer takes far longer over nested ones.
    """
    found = []
    for option in (option for option in options if "string" in option.types):
        terms = [regex(patterns.whole_match(pattern)) for pattern in option.values("pattern")]
        terms += [regex(patterns.STANDARD_FORMATS[name]) for name in option.values("format")]
        least, most = option.values("minLength"), option.values("maxLength")
        if least or most:
            longest = int(min(most)) if most else ""
            terms.append(f"/(?s:.){{{int(max(least, default=0))},{longest}}}/")
        if option.choices is not None:
            terms.append(either(literal(text) for text in option.choices if isinstance(text, str)))
        found.append(f"({' & '.join([*terms, within])})")
    return found


def _types(options: Sequence[Branch]) -> set[str]:
    return {name for option in options for name in option.types}


class _Notation(ABC):
    separator: str

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules = rules
        self._root = root

    @abstractmethod
    def _key(self, key: str | None) -> str:
        """With what stands between it and the value. None is any key."""

    @abstractmethod
    def _value(self, schema: Schema, options: list[Branch]) -> str: ...

    def any_members(self, schema: Schema | None = None) -> str:
        schema = schema or {}
        value = self._value(schema, branches(schema, self._root))
        member = self._rules.rule(f"{self._key(None)} {value}")
        return f"({member} ({self._rules.marker(self.separator)} {member})*)?"

    def members(self, option: Branch) -> str:
        """Each at most once, in any order: models do not keep to the schema's."""
        required = dict.fromkeys(key for keys in option.values("required") for key in keys)
        members = []
        for key in {**required, **dict.fromkeys(option.properties)}:
            schema = option.member(key)
            options = [one for one in branches(schema, self._root) if one.types]
            if options:
                members.append(self._rules.rule(f"{self._key(key)} {self._value(schema, options)}"))
        if len(members) > _MAX_UNORDERED:
            return self._in_order(members, len(required))
        return self._in_any_order(members, len(required)) if members else NOTHING

    def _in_any_order(self, members: list[str], required: int) -> str:
        """The first `required` of them must be there."""
        rules = self._rules
        some, rest = rules.new_name(), rules.new_name()
        steps = (
            f"{member} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members)
        )
        rules.define(f"{some}::_", "\n | ".join(steps))
        end = f"{NOTHING} %if is_ones([0:{required}])" if required else NOTHING
        more = f"{rules.marker(self.separator)} {some}::_ %if not(is_ones([0:{len(members)}]))"
        rules.define(f"{rest}::_", f"{end}\n | {more}")
        first = rules.rule(f"{some}::0x0")
        return first if required else f"{first}?"

    def _in_order(self, members: list[str], required: int) -> str:
        rules = self._rules
        comma = rules.marker(self.separator)
        first = later = NOTHING  # What may follow if no member came before, and if one did.
        for index in reversed(range(len(members))):
            member = rules.rule(f"{members[index]} {later}")
            if index < required:
                first, later = member, rules.rule(f"{comma} {member}")
            else:
                first = rules.rule(f"{member} | {first}")
                later = rules.rule(f"{comma} {member} | {later}")
        return first

    def _json(self, schema: Schema, types: set[str]) -> str:
        """The values of these types that the schema allows."""
        whole = {"allOf": [schema, {"type": sorted(types)}]}
        return self._rules.embed(schema_grammar(standalone(whole, self._root)))


def _words(options: Sequence[Branch]) -> list[str]:
    """JSON's and Python's spellings of the booleans and the null that a schema allows."""
    values = [value for value in (True, False, None) if any(one.admits(value) for one in options)]
    return [literal(word) for value in values for word in (json.dumps(value), repr(value))]


def _plain_key(key: str | None, equals: str) -> str:
    if key is None:
        return f"{_ANY_KEY} {literal(equals)}"
    return literal((key if _PLAIN_KEY.fullmatch(key) else literal(key)) + equals)


class _Xml(_Notation):
    separator = ""

    def _key(self, key: str | None) -> str:
        if key is None:
            return self._rules.terminal(rf'{literal(VALUE_START)} /[^<>\n]+/ ">\n"')
        return literal(f"{VALUE_START}{key}>\n")

    def _value(self, schema: Schema, options: list[Branch]) -> str:
        bare, end = without(VALUE_START, VALUE_END), literal(f"\n{VALUE_END}\n")
        types = _types(options) - {"string", *WORDS}
        plain = {"type", "allOf", "anyOf", "$ref"}
        limited = [one for one in options if any(part.keys() - plain for part in one.parts)]
        if any(one.any_text for one in options) and not _types(limited) & types:
            return self._rules.terminal(f"{bare} {literal(VALUE_END)} {_NEWLINE}")
        # The lexer follows the longest match, so text must not start as another value does.
        if brackets := r"\[" * ("array" in types) + r"\{" * ("object" in types):
            bare += f" & /([^{brackets}](?s:.*))?/"
        if types & {"integer", "number"}:
            number = regex(_NUMBER if "number" in types else _INTEGER)
            bare += rf" & ((/[^\n]*/ & ~{number}) /(\n(?s:.*))?/)"
        found = [f"{self._json(schema, types)} {end}"] if types else []
        if spelled := _words(options) + _texts(options, bare):
            found.append(self._rules.terminal(f"{either(spelled)} {end}"))
        return either(found)


class _Python(_Notation):
    separator = ", "
    any_string = r"/'([^'\\\n]|\\['\\nrt])*'/"

    def _key(self, key: str | None) -> str:
        return _plain_key(key, "=")

    def _value(self, schema: Schema, options: list[Branch]) -> str:
        found = [self._json(schema, _types(options)), *_words(options)]
        if any(option.any_text for option in options):
            found.append(self.any_string)
        elif texts := _texts(options, r"/[^'\\\n]*/"):
            quote = literal("'")
            found.append(self._rules.terminal(f"{quote} {either(texts)} {quote}"))
        return either(found)


class _RawPython(_Python):
    any_string = "/'[^']*'/"


class _Gemma(_Notation):
    separator = ","

    def __init__(self, rules: Rules, root: Schema) -> None:
        super().__init__(rules, root)
        self._written: dict[str, str] = {}

    def _key(self, key: str | None) -> str:
        return _plain_key(key, ":")

    def _value(self, schema: Schema, options: list[Branch]) -> str:
        text = json.dumps(schema)
        if text not in self._written:
            self._written[text] = self._rules.new_name()  # First, since it may refer to itself.
            self._rules.define(self._written[text], either(self._spellings(schema, options)))
        return self._written[text]

    def _spellings(self, schema: Schema, options: list[Branch]) -> list[str]:
        rules, types = self._rules, _types(options)
        found = _words(options)
        if texts := _texts(options, without(GEMMA_QUOTE)):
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
        items = option.values("items")
        if any(isinstance(item, list) for item in items):
            return None
        if any(map(option.values, ("prefixItems", "enum", "const"))):
            return None
        schema = {"allOf": items} if items else {}
        options = [one for one in branches(schema, self._root) if one.types]
        least = int(max(option.values("minItems"), default=0))
        most = min(option.values("maxItems"), default=None)
        if not options or most == 0:
            return '"[" "]"'
        item = self._value(schema, options)
        count = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        more = "" if most == 1 else f'("," {item}){{{count}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, option: Branch) -> str | None:
        if any(map(option.values, ("patternProperties", *_WHOLE_OBJECT_KEYWORDS))):
            return None
        if option.properties or any(option.values("required")):
            return f'"{{" {self.members(option)} "}}"'
        values = option.member("")
        if not any(one.types for one in branches(values, self._root)):
            return '"{" "}"'
        return f'"{{" {self.any_members(values)} "}}"'
