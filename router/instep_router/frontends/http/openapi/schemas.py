"""Derives JSON schemas from the models that parse requests, and from the shapes of replies."""

from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import ModelSchema

from instep_core.sampling import SAMPLING_OPTIONS
from instep_router.frontends.http.openapi.wire_types import (
    HIDDEN_FIELDS,
    OPEN_OBJECTS,
    wire_types,
)
from instep_router.frontends.http.shared.objects import Json, JsonObject
from instep_router.frontends.http.shared.sampling import WithSampling

_NULL = {"type": "null"}


def json_schemas(types: Iterable[Any]) -> tuple[dict[Any, Json], Json]:
    """The schema of each type, and the components that those refer to."""
    found, shared = TypeAdapter.json_schemas(
        [(each, "validation", TypeAdapter(each)) for each in dict.fromkeys(types)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    return {each: schema for (each, _), schema in found.items()}, shared["$defs"]


class _Generator(GenerateJsonSchema):
    """Adds what `JsonObject` does before pydantic sees a body."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: ModelSchema) -> Json:
        described, model = super().model_schema(schema), schema["cls"]
        if not issubclass(model, JsonObject):
            return described
        described.pop("description", None)  # Its docstring is for developers.
        properties = described["properties"]
        for name in HIDDEN_FIELDS.get(model, ()):
            del properties[name]
        for name, kind in wire_types(model).items():
            key = model.model_fields[name].alias or name
            properties[key] = self.generate_inner(TypeAdapter(kind).core_schema)
        for name in properties.keys() - described.get("required", ()):
            properties[name] = _or_null(properties[name])
        if issubclass(model, WithSampling):
            for name, (_, (low, high)) in SAMPLING_OPTIONS.items():
                properties[name] |= {"minimum": low, "maximum": high}
        for other, ours in getattr(model, "spellings", {}).items():
            properties[other] = properties[ours] | {"description": f"Another name for {ours}."}
        for name, values in model.neutral.items():
            meaning = "Not supported, and accepted only with a value that asks for nothing."
            properties.setdefault(name, {"enum": [*values, None], "description": meaning})
        for name in sorted(model.harmless):
            properties[name] = {"description": "Ignored, since it cannot change the answer."}
        if not issubclass(model, OPEN_OBJECTS):
            # Null means absent, even under an unknown name.
            described["additionalProperties"] = _NULL
        return described


def _or_null(schema: Json) -> Json:
    default = {"default": schema.pop("default")} if "default" in schema else {}
    choices = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
    return {"anyOf": choices if _NULL in choices else [*choices, _NULL]} | default
