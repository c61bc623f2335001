"""Chooses the shape of an error: that of the API which the request was for."""

from starlette.datastructures import Headers
from starlette.types import Scope

from instep_router.frontends.error_table import Failure
from instep_router.frontends.http.anthropic.errors import anthropic_error, speaks_anthropic
from instep_router.frontends.http.shared.errors import error_object
from instep_router.frontends.http.shared.objects import Json


def refusal_object(scope: Scope, failure: Failure) -> Json:
    # A request whose headers are still arriving has no path yet.
    if speaks_anthropic(scope.get("path", ""), Headers(scope=scope)):
        return anthropic_error(failure)
    return error_object(failure)
