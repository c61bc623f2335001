"""Rewrites schemas as zod and pydantic write them into ones that llguidance takes.

A rewritten schema allows no value that the original refuses. A keyword that cannot be rewritten
stays, and llguidance refuses it by name.
"""

from collections.abc import Callable, Mapping
from typing import Any

from instep_router.outputs import patterns
from instep_router.outputs.parameters import Schema, TooManyBranchesError, branches

_ONE_SCHEMA = (
    *("items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not"),
    *("if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
)
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_ANNOTATIONS = (
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "contentEncoding", "contentMediaType", "contentSchema"),
)
_NO_EFFECT: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "minProperties": (0,),
    "not": (False,),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
}
# llguidance spells bounds out in digits, and fails on those of a whole floating-point type.
_LARGEST_BOUND = 2**63
_CLAMPED_BOUND = 10**18


def simplified(root: Schema) -> Schema:
    result = _map_schemas(root, lambda schema: _simplify(schema, root))
    return result if isinstance(result, Mapping) else {"allOf": [result]}


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with a copy of what its references need."""
    used: set[str] = set()

    def rebase(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(reference := part.get("$ref"), str) and reference.startswith("#"):
            used.add(reference)
            part["$ref"] = f"#/$defs/root{reference[1:]}"
        return part

    rebased: Schema = _map_schemas(schema, rebase)
    if not used:
        return rebased
    copy = _map_schemas(root, rebase)
    shared = ("$defs", "definitions")
    only_shared = all(reference.startswith(("#/$defs/", "#/definitions/")) for reference in used)
    keys = [key for key in copy if key in shared or not (only_shared or key in ("$id", "id"))]
    return {**rebased, "$defs": {"root": {key: copy[key] for key in keys}}}


def _map_schemas(schema: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """Changes a copy of each schema, inner ones first. Data, such as a `const`, is left alone."""
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _LISTS and isinstance(value, list):
            copy[key] = [_map_schemas(item, change) for item in value]
        elif key in _MAPS and isinstance(value, Mapping):
            copy[key] = {name: _map_schemas(item, change) for name, item in value.items()}
        elif key in _ONE_SCHEMA:
            copy[key] = _map_schemas(value, change)
    return change(copy)


def _simplify(schema: dict[str, Any], root: Schema) -> dict[str, Any] | bool:
    for key in list(schema):
        if key in _ANNOTATIONS or schema[key] in _NO_EFFECT.get(key, ()):
            del schema[key]
    if schema.get("not") in ({}, True):
        return False
    if "then" not in schema and "else" not in schema:
        schema.pop("if", None)
    if schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    if schema.pop("nullable", None) is True and isinstance(schema.get("type"), str):  # OpenAPI 3.0
        schema["type"] = [schema["type"], "null"]
    for key, sign in (("minimum", -1), ("maximum", 1)):
        if isinstance(schema.get(key), int | float) and sign * schema[key] > _LARGEST_BOUND:
            schema[key] = sign * _CLAMPED_BOUND
    _simplify_text(schema)
    _simplify_unions(schema)
    _simplify_keys(schema, root)
    return schema


def _simplify_text(schema: dict[str, Any]) -> None:
    name = schema.get("format")
    if isinstance(name, str) and name not in patterns.STANDARD_FORMATS:
        del schema["format"]  # In JSON Schema, an unknown format only annotates.
        if name in patterns.OTHER_FORMATS:
            schema.setdefault("pattern", f"^({patterns.OTHER_FORMATS[name]})$")
    if isinstance(schema.get("pattern"), str) and isinstance(schema.get("allOf", []), list):
        *others, schema["pattern"] = patterns.without_lookahead(schema["pattern"])
        if others:
            schema["allOf"] = [*schema.get("allOf", []), *({"pattern": text} for text in others)]


def _simplify_unions(schema: dict[str, Any]) -> None:
    match schema:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(options)}:
            # A tag with a default is not required, but the options overlap without it.
            schema["oneOf"] = [{"allOf": [option, {"required": [tag]}]} for option in options]
        case {"anyOf": [{"type": "number"} as number, {"pattern": str(text)}, *others]}:
            if patterns.looks_around(text):  # pydantic's Decimal can as well be a number.
                schema["anyOf"] = [number, *others]


def _simplify_keys(schema: dict[str, Any], root: Schema) -> None:
    """Turns `propertyNames` into `properties` or `patternProperties`."""
    if "propertyNames" not in schema:
        return
    try:
        options = branches(schema["propertyNames"], root)
    except TooManyBranchesError:
        return
    known = {"type", "enum", "const", "$ref", "anyOf", "allOf", "id", *_ANNOTATIONS}
    known |= {"pattern", "format", "minLength", "maxLength"}
    if any(part.keys() - known for option in options for part in option.parts):
        return
    if any(option.any_text for option in options):
        del schema["propertyNames"]
        return
    if "properties" in schema or "patternProperties" in schema:
        return
    value = schema.get("additionalProperties", True)
    if all(option.choices is not None for option in options):
        keys = [key for option in options for key in option.choices or () if isinstance(key, str)]
        schema["properties"] = dict.fromkeys(keys, value)
    elif len(options) == 1 and (pattern := _key_pattern(options[0].parts)):
        schema["patternProperties"] = {pattern: value}
    else:
        return
    schema["additionalProperties"] = False
    del schema["propertyNames"]


def _key_pattern(parts: tuple[Schema, ...]) -> str | None:
    """None unless one pattern says it all."""
    found: list[str] = []
    for part in parts:
        if "pattern" in part:
            found.append(str(part["pattern"]))
        elif format_pattern := patterns.STANDARD_FORMATS.get(str(part.get("format"))):
            found.append(f"^({format_pattern})$")
        if "minLength" in part or "maxLength" in part:
            found.append(f"^(?s:.){{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$")
    return found[0] if len(found) == 1 else None
