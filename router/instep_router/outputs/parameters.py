"""Reads a tool's schema, for the formats that write each argument on its own.

The parser reads schemas that nothing has checked, so a keyword of the wrong type is ignored.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from instep_router.outputs.patterns import STANDARD_FORMATS
from instep_router.prompts.chat.json_data import MAX_NESTING

Schema = Mapping[str, Any]

_ALL_TYPES = frozenset({"string", "boolean", "integer", "number", "array", "object", "null"})
_TEXT_KEYWORDS = ("minLength", "maxLength", "pattern")
_MAX_STEPS = 8192
_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class TooManyBranchesError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Branch:
    """One alternative of a schema. A value must satisfy the own keywords of all its parts."""

    parts: tuple[Schema, ...] = ()

    def values(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def choices(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        lists = [[value] for value in self.values("const")]
        lists += [values for values in self.values("enum") if isinstance(values, list)]
        if not lists:
            return None
        return [value for value in lists[0] if all(value in others for others in lists[1:])]

    @property
    def types(self) -> frozenset[str]:
        types = _ALL_TYPES
        for part in self.parts:
            given = part.get("type", [])
            named = set(map(str, given if isinstance(given, list) else [given])) & _ALL_TYPES
            if "number" in named:
                named.add("integer")
            if named and part.get("nullable") is True:
                named.add("null")
            types &= named or _ALL_TYPES
        if (choices := self.choices) is not None:
            types &= {_type_of(value) for value in choices}
        return types

    @property
    def any_text(self) -> bool:
        limited = self.choices is not None or any(map(self.values, _TEXT_KEYWORDS))
        limited |= any(str(name) in STANDARD_FORMATS for name in self.values("format"))
        return "string" in self.types and not limited

    @property
    def properties(self) -> list[str]:
        listed = (keys for keys in self.values("properties") if isinstance(keys, Mapping))
        return list(dict.fromkeys(key for keys in listed for key in keys))

    def member(self, key: str) -> Schema:
        """The schema of one property."""
        schemas = []
        for part in self.parts:
            listed = part.get("properties")
            if isinstance(listed, Mapping) and key in listed:
                schemas.append(listed[key])
            elif "additionalProperties" in part and "patternProperties" not in part:
                schemas.append(part["additionalProperties"])
        return {"allOf": schemas} if schemas else {}

    def admits(self, value: object) -> bool:
        """By its type, listed values and bounds. That is enough to tell it from text."""
        choices = self.choices
        if _type_of(value) not in self.types or (choices is not None and value not in choices):
            return False
        if not isinstance(value, int | float) or isinstance(value, bool):
            return True
        low, high = (
            [bound for bound in self.values(keyword) if isinstance(bound, int | float)]
            for keyword in ("minimum", "maximum")
        )
        return all(value >= bound for bound in low) and all(value <= bound for bound in high)


def branches(schema: object, root: Schema) -> list[Branch]:
    """The alternatives of a schema, with `$ref`, `allOf`, `anyOf` and `oneOf` multiplied out."""
    steps = 0

    def expand(schema: object, above: tuple[int, ...]) -> list[tuple[Schema, ...]]:
        nonlocal steps
        if schema is False or id(schema) in above:
            return []
        if not isinstance(schema, Mapping):
            return [()]
        found: list[tuple[Schema, ...]] = [(schema,)]
        for options in _factors(schema, root):
            steps += len(options)
            if steps > _MAX_STEPS or len(above) > MAX_NESTING:
                raise TooManyBranchesError
            more = [parts for option in options for parts in expand(option, (*above, id(schema)))]
            steps += len(found) * sum(map(len, more)) + len(more) * sum(map(len, found))
            if steps > _MAX_STEPS:
                raise TooManyBranchesError
            found = [first + second for first in found for second in more]
        return found

    return [Branch(parts) for parts in expand(schema, ())]


class Parameters:
    """What a parser needs to know of a tool's schema. One that is too involved allows anything."""

    def __init__(self, schema: Schema | None, within: list[Branch] | None = None) -> None:
        """`within` is the part of the schema that is meant, if not the whole."""
        self._root = schema or {}
        self._objects = within or self._branches(self._root)
        self.names = {key for branch in self._objects for key in branch.properties}

    def branches(self, key: str) -> list[Branch]:
        listing = [branch for branch in self._objects if key in branch.properties]
        return self._branches({"anyOf": [one.member(key) for one in listing or self._objects]})

    def inside(self, options: list[Branch]) -> "Parameters":
        """The members of a value that has these alternatives."""
        return Parameters(self._root, options)

    def items(self) -> list[Branch]:
        return self._branches({"anyOf": [{"allOf": one.values("items")} for one in self._objects]})

    def _branches(self, schema: Schema) -> list[Branch]:
        try:
            return branches(schema, self._root) or [Branch()]
        except TooManyBranchesError:
            return [Branch()]


def referent(reference: object, root: Schema) -> Any:
    """None unless the reference points at something in `root`."""
    start, *path = unquote(str(reference)).split("/")
    target: Any = root if start == "#" else None
    for key in path:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        name = key.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, Mapping) else None
    return target


def _factors(schema: Schema, root: Schema) -> Iterator[list[Any]]:
    """Lists of schemas. A value satisfies one schema of each list."""
    if "$ref" in schema:
        yield [referent(schema["$ref"], root)]
    if isinstance(schema.get("allOf"), list):
        yield from ([part] for part in schema["allOf"])
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            yield schema[keyword]


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "")
