"""What the notations that write each argument on its own have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence

from instep_router.outputs import patterns
from instep_router.outputs.grammar.lark import NOTHING, Rules, either, regex
from instep_router.outputs.grammar.schemas import standalone
from instep_router.outputs.grammar.structures import literal, schema_grammar
from instep_router.outputs.parameters import Branch, Schema, branches

WHOLE_OBJECT_KEYWORDS = ("enum", "const", "minProperties", "maxProperties")
_MAX_UNORDERED = 64  # A rule's parameter has a bit for each member.


def text_terminals(options: Sequence[Branch], within: str) -> list[str]:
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


def types_of(options: Sequence[Branch]) -> set[str]:
    return {name for option in options for name in option.types}


class Notation(ABC):
    """A writer of the rules for one tool's arguments."""

    separator: str

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules = rules
        self._root = root

    @abstractmethod
    def _member(self, key: str | None, schema: Schema, options: list[Branch]) -> str:
        """A key and its value. None is any key."""

    def any_members(self, schema: Schema | None = None) -> str:
        schema = schema or {}
        member = self._rules.rule(self._member(None, schema, branches(schema, self._root)))
        return f"({member} ({self._rules.marker(self.separator)} {member})*)?"

    def members(self, option: Branch) -> str:
        """Each at most once, in any order: models do not keep to the schema's."""
        required = dict.fromkeys(key for keys in option.values("required") for key in keys)
        members = []
        for key in {**required, **dict.fromkeys(option.properties)}:
            schema = option.member(key)
            options = [one for one in branches(schema, self._root) if one.types]
            if options:
                members.append(self._rules.rule(self._member(key, schema, options)))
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

    def _items(self, option: Branch) -> tuple[Schema, list[Branch], int, int | None] | None:
        """An array's item and its alternatives, and the bounds on their number, if that is all."""
        items = option.values("items")
        if any(isinstance(item, list) for item in items):
            return None
        if any(map(option.values, ("prefixItems", "enum", "const"))):
            return None
        schema = {"allOf": items} if items else {}
        options = [one for one in branches(schema, self._root) if one.types]
        most = min(map(int, option.values("maxItems")), default=None) if options else 0
        return schema, options, int(max(option.values("minItems"), default=0)), most

    def _object_members(self, option: Branch) -> str | None:
        """None if the schema asks for more than a list of members can say."""
        if any(map(option.values, ("patternProperties", *WHOLE_OBJECT_KEYWORDS))):
            return None
        if option.properties or any(option.values("required")):
            return self.members(option)
        values = option.member("")
        if not any(one.types for one in branches(values, self._root)):
            return NOTHING
        return self.any_members(values)

    def _json(self, schema: Schema, types: set[str]) -> str:
        """The values of these types that the schema allows."""
        whole = {"allOf": [schema, {"type": sorted(types)}]}
        return self._rules.embed(schema_grammar(standalone(whole, self._root)))


def word_literals(options: Sequence[Branch]) -> list[str]:
    """JSON's and Python's spellings of the booleans and the null that a schema allows."""
    values = [value for value in (True, False, None) if any(one.admits(value) for one in options)]
    return [literal(word) for value in values for word in (json.dumps(value), repr(value))]
