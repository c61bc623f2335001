"""Reads a tool's schema, for the formats that write each argument on its own."""

from collections.abc import Mapping
from typing import Any

from instep_router.text.json_data import MAX_NESTING
from instep_router.text.messages import Tool

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}
_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def properties(tool: Tool) -> dict[str, Any]:
    """Each parameter's schema, with a reference at its top followed."""
    listed = (tool.parameters or {}).get("properties")
    if not isinstance(listed, Mapping):
        return {}
    return {name: _followed(schema, tool) for name, schema in listed.items()}


def is_any(schema: object, type_name: str) -> bool:
    """Whether the schema asks for this type and nothing more."""
    return (
        isinstance(schema, Mapping)
        and schema.get("type") == type_name
        and schema.keys() <= {"type", *_NOTES}
    )


def text_choices(schema: object) -> list[str]:
    """The values of an enumeration of strings, or none for any other schema."""
    if not isinstance(schema, Mapping) or not schema.keys() <= {"type", "enum", "const", *_NOTES}:
        return []
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and all(isinstance(v, str) for v in values) else []


def fits_better_than_text(value: object, schema: object, tool: Tool) -> bool:
    """Whether text that can be read as `value` was meant as that."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        item = _followed(pending.pop(), tool)
        if not isinstance(item, Mapping) or id(item) in seen:
            continue
        seen.add(id(item))
        types.update(str(name).replace("integer", "number") for name in _listed(item, "type"))
        listed = (*_listed(item, "enum"), *_listed(item, "const"))
        types.update(_TYPES.get(type(one), "") for one in listed)
        pending += (one for key in ("anyOf", "oneOf", "allOf") for one in _listed(item, key))
    return "string" not in types or _TYPES[type(value)] in types


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def _followed(schema: Any, tool: Tool) -> Any:
    for _ in range(MAX_NESTING):
        if not isinstance(schema, Mapping) or schema.keys() - _NOTES != {"$ref"}:
            break
        root, *path = str(schema["$ref"]).split("/")
        target: Any = tool.parameters if root == "#" else None
        for key in path:
            target = target.get(key) if isinstance(target, Mapping) else None
        if target is None:
            break
        schema = target
    return schema
