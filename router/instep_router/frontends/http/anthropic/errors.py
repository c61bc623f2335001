"""Anthropic's error object, and the requests that get it."""

from collections.abc import Container

from instep_router.access.request_context import current_request
from instep_router.frontends.error_table import Failure
from instep_router.frontends.http.shared.errors import error_message
from instep_router.frontends.http.shared.objects import Json

VERSION_HEADER = "anthropic-version"
"""Every client of Anthropic's sends it."""

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def speaks_anthropic(path: str, header_names: Container[str]) -> bool:
    """Both APIs list their models at one path, so there the header tells them apart."""
    return path.startswith("/v1/messages") or (
        path.startswith("/v1/models") and VERSION_HEADER in header_names
    )


def anthropic_error(failure: Failure) -> Json:
    """It is also the event that ends a broken stream."""
    kind = _TYPES.get(failure.http_status, "api_error")
    error: Json = {"type": kind, "message": error_message(failure), "param": failure.field}
    if failure.field == "thread":
        # On this code the SDK's tool runner goes on without a thread, sending the whole history.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error, "request_id": current_request().request_id or None}
