"""The three spellings of structured output: OpenAI's, vLLM's and llama-server's."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject
from instep_router.types.output_spec import Structure


class NamedSchema(JsonObject):
    harmless: ClassVar = frozenset({"name", "description", "strict"})

    # Pydantic keeps the names `schema` and `json` for itself.
    schema_: Any = Field(alias="schema")


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError('is required if type is "json_schema", and only then.', "json_schema")
        return self

    def structures(self) -> Iterator[Structure]:
        if self.json_schema:
            field = "response_format.json_schema.schema"
            yield Structure("json_schema", self.json_schema.schema_, field)
        elif self.type == "json_object":
            yield Structure("json_object", None, "response_format")


class StructuredOutputs(JsonObject):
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
