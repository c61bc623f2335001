"""Gives a request body the sampling options that `Sampling` declares."""

from typing import Any, TypeVar

from pydantic import create_model

from instep_core.sampling import SAMPLING_OPTIONS
from instep_router.frontends.http.shared.objects import JsonObject


class WithSampling(JsonObject):
    """The base of a body that is decorated with `add_sampling_fields`."""

    def sampling(self) -> dict[str, float]:
        """The options that the caller set."""
        values = ((name, getattr(self, name)) for name in SAMPLING_OPTIONS)
        return {name: value for name, value in values if value is not None}


Body = TypeVar("Body", bound=WithSampling)


def add_sampling_fields(body: type[Body]) -> type[Body]:
    fields: dict[str, Any] = {
        name: (kind | None, None) for name, (kind, _) in SAMPLING_OPTIONS.items()
    }
    return create_model(body.__name__, __base__=body, __module__=body.__module__, **fields)
