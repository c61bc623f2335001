"""Says plainly what is wrong with a caller's arguments. The router checks their values."""

import difflib
import json
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from instep_core.errors import InvalidRequestError

M = TypeVar("M", bound=Message)

_EXPECTED = {
    FieldDescriptor.TYPE_BOOL: "True or False",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_INT32: "an integer of at most 32 bits",
    FieldDescriptor.TYPE_INT64: "an integer of at most 64 bits",
    FieldDescriptor.TYPE_STRING: "a string of valid Unicode",
}


def given_options(options: Mapping[str, object], known: type) -> dict[str, Any]:
    """Those that are not None. `known` is the TypedDict that lists them."""
    for name in options:
        if name not in known.__annotations__:
            raise TypeError(f"There is no option {name!r}. {_hint(name, known.__annotations__)}")
    return {name: value for name, value in options.items() if value is not None}


def record(field: str, value: Any, keys: Collection[str]) -> dict[str, Any]:
    """A dict's entries that are not None."""
    if not isinstance(value, Mapping):
        raise wrong(field, value, "a dict")
    given = {key: item for key, item in value.items() if item is not None}
    for key in given:
        if key not in keys:
            problem = f"has the key {reprlib.repr(key)}, which is not supported."
            raise InvalidRequestError(f"{field} {problem} {_hint(str(key), keys)}", field)
    return given


def entries(field: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A list's items, each with its own name."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise wrong(field, value, "a list")
    return ((f"{field}[{index}]", item) for index, item in enumerate(value))


def build(kind: type[M], within: str = "", /, **fields: Any) -> M:
    """Protobuf refuses a wrong type, a huge number or a lone surrogate without naming the field."""
    for name, value in fields.items():
        # Protobuf would take a string for a list of its characters.
        if isinstance(value, str | bytes) and kind.DESCRIPTOR.fields_by_name[name].is_repeated:
            raise wrong(within + name, value, "a list")
    try:
        return kind(**fields)
    except (TypeError, ValueError, AttributeError):
        for name, value in fields.items():
            try:
                kind(**{name: value})
            except (TypeError, ValueError, AttributeError):
                field = kind.DESCRIPTOR.fields_by_name[name]
                raise wrong(within + name, value, _expected(field)) from None
        raise


def json_text(field: str, value: object) -> str:
    """A string is taken to be JSON already."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise wrong(field, value, "a dict that can be written as JSON") from None


def wrong(field: str, value: object, expected: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} is {reprlib.repr(value)}; expected {expected}.", field)


def _hint(name: str, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(name, list(known), n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Expected one of {', '.join(known)}."


def _expected(field: Any) -> str:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return "a dict from token ids to numbers"
    one = _EXPECTED.get(field.type, "a dict")
    return f"a list, each item {one}" if field.is_repeated else one
