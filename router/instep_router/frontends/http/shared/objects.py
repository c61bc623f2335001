"""What every JSON object that callers send has in common."""

from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from instep_core.errors import quote
from instep_router.frontends.http.shared.body import FieldError
from instep_router.limits.validation import suggest

Json = dict[str, Any]
T = TypeVar("T")
Array = Annotated[list[T], Field(fail_fast=True)]
OneOrMore = Annotated[Array[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class JsonObject(BaseModel):
    """The base of every request schema.

    Null means absent. An option that we lack is refused, unless it cannot change the result.
    """

    model_config = ConfigDict(strict=True)

    harmless: ClassVar[frozenset[str]] = frozenset()
    """Accepted with any value."""
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Not supported, but accepted with one of these values, which ask for nothing."""

    @classmethod
    def reshape(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A subclass may bring other spellings into the shape of its fields."""
        return given

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        fields = cls._names()
        for name, value in cls.reshape(given).items():
            if value is None or name in cls.harmless:
                continue
            if name in fields:
                kept[name] = _as_integer(value) if name in cls._integers() else value
            elif name not in cls.neutral:
                hint = suggest(name, fields) or " Remove it."
                raise FieldError(f"is not a supported option.{hint}", name)
            elif value not in cls.neutral[name]:
                raise FieldError(f"is {quote(value)}, which is not supported. Remove it.", name)
        return kept

    @classmethod
    @cache
    def _names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    @cache
    def _integers(cls) -> frozenset[str]:
        fields = cls.model_fields.items()
        return frozenset(name for name, field in fields if field.annotation in (int, int | None))


class OpenObject(JsonObject):
    """An object whose unknown keys are ignored."""

    @classmethod
    def reshape(cls, given: Json) -> Json:
        return {name: value for name, value in given.items() if name in cls._names()}


def is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _as_integer(value: Any) -> Any:
    """Data frames write 4 as 4.0. A float from 2^53 up may have lost digits, so it stays one."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if exact else value
