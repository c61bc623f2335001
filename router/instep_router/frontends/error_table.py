"""The one table that says how each error looks on each frontend."""

import logging
import traceback
from dataclasses import dataclass

from grpc import StatusCode

from instep_core import errors
from instep_router.access.request_context import current_request

logger = logging.getLogger(__name__)

_INVALID = "invalid_request_error"


@dataclass(frozen=True, slots=True)
class Failure:
    """An error as a caller sees it, over either protocol."""

    http_status: int
    grpc_code: StatusCode
    type: str
    code: str
    message: str
    field: str | None
    retry_after: float | None
    """Set only where a retry can help."""


_TABLE: dict[type, tuple[int, StatusCode, str, str]] = {
    errors.InvalidRequestError: (400, StatusCode.INVALID_ARGUMENT, _INVALID, "invalid_request"),
    errors.ContextLengthError: (
        400,
        StatusCode.INVALID_ARGUMENT,
        _INVALID,
        "context_length_exceeded",
    ),
    errors.RequestTooLargeError: (413, StatusCode.INVALID_ARGUMENT, _INVALID, "request_too_large"),
    errors.ModelNotFoundError: (404, StatusCode.NOT_FOUND, _INVALID, "model_not_found"),
    errors.NotFoundError: (404, StatusCode.NOT_FOUND, _INVALID, "not_found"),
    errors.ConflictError: (409, StatusCode.FAILED_PRECONDITION, _INVALID, "conflict"),
    errors.AuthenticationError: (
        401,
        StatusCode.UNAUTHENTICATED,
        "authentication_error",
        "unauthenticated",
    ),
    errors.PermissionDeniedError: (
        403,
        StatusCode.PERMISSION_DENIED,
        "permission_error",
        "permission_denied",
    ),
    errors.OverloadedError: (429, StatusCode.RESOURCE_EXHAUSTED, "rate_limit_error", "overloaded"),
    errors.UnavailableError: (503, StatusCode.UNAVAILABLE, "server_error", "unavailable"),
    errors.InstepError: (500, StatusCode.INTERNAL, "server_error", "internal_error"),
}


def describe(error: Exception) -> Failure:
    """Also notes the failure in the request context.

    An error that was not written for users is logged, and is kept from them.
    """
    if not isinstance(error, errors.InstepError):
        # Without its text, which may quote a prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        logger.error("A request failed unexpectedly with %s\n%s", type(error).__name__, where)
        error = errors.InstepError("The server failed unexpectedly. Its log has the cause.")
    failure = Failure(
        *next(_TABLE[kind] for kind in type(error).__mro__ if kind in _TABLE),
        # A message may quote input, and neither frontend can send a lone surrogate.
        message=str(error).encode(errors="backslashreplace").decode(),
        field=error.field if isinstance(error, errors.InvalidRequestError) else None,
        retry_after=error.retry_after if isinstance(error, errors.RetryableError) else None,
    )
    request_context = current_request()
    request_context.error_code, request_context.error_param = failure.code, failure.field
    return failure
