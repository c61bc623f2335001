"""Walks JSON values that came with a request."""

from collections.abc import Callable, Mapping
from typing import Any

from instep_core.errors import RequestTooLargeError

MAX_NESTING = 64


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
