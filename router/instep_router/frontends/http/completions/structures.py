"""The spellings of structured output: OpenAI's, vLLM's and llama-server's."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject
from instep_router.types.output_spec import Structure

_PLAIN_FIELDS: dict[str, Literal["json_schema", "regex", "choice", "grammar"]] = {
    "json_schema": "json_schema",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


class NamedSchema(JsonObject):
    harmless: ClassVar = frozenset({"name", "description", "strict"})

    # Pydantic keeps the names `schema` and `json` for itself.
    schema_: Any = Field(alias="schema")


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Any = Field(None, alias="schema")
    """Where llama-server takes it."""

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if self.schema_ is not None:
            if self.json_schema or self.type == "text":
                raise FieldError('cannot be used with json_schema or the type "text".', "schema")
        elif (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError('is required if type is "json_schema", and only then.', "json_schema")
        return self

    def structures(self) -> Iterator[Structure]:
        if self.json_schema:
            field = "response_format.json_schema.schema"
            yield Structure("json_schema", self.json_schema.schema_, field)
        elif self.schema_:
            yield Structure("json_schema", self.schema_, "response_format.schema")
        elif self.type != "text":
            yield Structure("json_object", None, "response_format")


class StructuredOutputs(JsonObject):
    harmless: ClassVar = frozenset({"disable_fallback"})
    neutral: ClassVar = {
        "disable_any_whitespace": (True, False),  # JSON is always written in one style.
        "disable_additional_properties": (False,),
    }

    json_: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Array[str] | None = None
    grammar: str | None = None

    def structures(self) -> Iterator[Structure]:
        if self.json_ is not None:
            yield Structure("json_schema", self.json_, "structured_outputs.json")
        if self.json_object:
            yield Structure("json_object", None, "structured_outputs.json_object")
        for kind in ("regex", "choice", "grammar"):
            if (value := getattr(self, kind)) is not None:
                yield Structure(kind, value, f"structured_outputs.{kind}")


class WithStructure(JsonObject):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    grammar: str = ""
    json_schema: Any = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Array[str] | None = None
    guided_grammar: str | None = None

    @model_validator(mode="after")
    def _allow_only_one(self) -> Self:
        first, second, *_ = *self._structures(), None, None
        if first and second:
            raise FieldError(f"cannot be used with {first.field}. Send only one.", second.field)
        return self

    def structure(self) -> Structure | None:
        return next(self._structures(), None)

    def _structures(self) -> Iterator[Structure]:
        for spelling in (self.response_format, self.structured_outputs):
            if spelling:
                yield from spelling.structures()
        if self.grammar:
            yield Structure("grammar", self.grammar, "grammar")
        for field, kind in _PLAIN_FIELDS.items():
            if (value := getattr(self, field)) is not None:
                yield Structure(kind, value, field)
