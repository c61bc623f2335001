"""Reads and walks JSON values that came with a request."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import from_json

from instep_core.errors import RequestTooLargeError

MAX_NESTING = 64


def read_json(text: str) -> Any:
    """The value that `text` spells, or else the text."""
    try:
        value = from_json(text)
        check_nesting("", value)
    except (ValueError, RequestTooLargeError):
        return text
    return value


def read_arguments(text: str, field: str) -> dict[str, Any]:
    """An earlier call's arguments as an object, whatever the model wrote.

    An object that was cut short is closed. Other text becomes the value of one argument.
    """
    value: Any = text
    for _ in range(2):  # Some clients encode the arguments twice.
        with contextlib.suppress(ValueError):
            value = _whole_or_cut(value) if isinstance(value, str) else value
    check_nesting(field, value)
    if value is None or value == "":
        return {}
    return value if isinstance(value, dict) else {"arguments": value}


def _whole_or_cut(text: str) -> Any:
    try:
        return from_json(text.strip() or "null")
    except ValueError as error:
        # The partial parser would also drop, without a word, what follows a whole object.
        if not str(error).startswith("EOF"):
            raise
    return from_json(text, allow_partial="trailing-strings")


def check_nesting(field: str, value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, Mapping | list | tuple)]
        if not containers:
            return
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, Mapping) else item)
        ]
    raise RequestTooLargeError(
        f"{field} nests objects and arrays more than {MAX_NESTING} deep, which is the limit. "
        "Flatten it.",
        field,
    )


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value
