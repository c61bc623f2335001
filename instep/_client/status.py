"""Turns a gRPC status back into the error that the router raised."""

import re
from typing import Any

from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]
from grpc import StatusCode

from instep._client.connection import Route
from instep_core import errors

_REFUSALS = {
    "INVALID_REQUEST": errors.InvalidRequestError,
    "CONTEXT_LENGTH_EXCEEDED": errors.ContextLengthError,
    "REQUEST_TOO_LARGE": errors.RequestTooLargeError,
    "MODEL_NOT_FOUND": errors.ModelNotFoundError,
    "NOT_FOUND": errors.NotFoundError,
    "CONFLICT": errors.ConflictError,
}
_RETRYABLE = {"OVERLOADED": errors.OverloadedError, "UNAVAILABLE": errors.UnavailableError}
_DENIALS = {
    "UNAUTHENTICATED": errors.AuthenticationError,
    "PERMISSION_DENIED": errors.PermissionDeniedError,
}
# gRPC tells only in words that it found no connection for a call.
_NO_CONNECTION = re.compile(
    "connections to all backends failing|failed to connect to all addresses|errors resolving"
    "|DNS resolution failed|empty address list"
)


class NotSentError(errors.UnavailableError):
    """The request reached no server."""


def read_error(call: Any, route: Route, timeout: float | None) -> Exception:
    message, target = call.details(), route.target
    cause = _detail(call, error_details_pb2.ErrorInfo())
    if cause.reason in _REFUSALS:
        violations = _detail(call, error_details_pb2.BadRequest()).field_violations
        field = violations[0].field.removeprefix("options.") if violations else None
        return _REFUSALS[cause.reason](message, field)
    if cause.reason in _RETRYABLE:
        delay = _detail(call, error_details_pb2.RetryInfo()).retry_delay
        return _RETRYABLE[cause.reason](message, delay.ToTimedelta().total_seconds())
    if cause.reason in _DENIALS:
        return _DENIALS[cause.reason](message)
    if cause.reason:
        return errors.InstepError(message)

    match call.code():
        case StatusCode.DEADLINE_EXCEEDED:
            return TimeoutError(f"The call to {target} did not end within {timeout} seconds.")
        case StatusCode.UNAVAILABLE if _NO_CONNECTION.match(message):
            tls = (
                "It must have TLS, with a certificate for that name which tls_ca trusts."
                if route.credentials
                else "If it has TLS, pass tls=True or tls_ca."
            )
            return NotSentError(
                f"No gRPC server answers at {target}. Start one with `instep serve MODEL`, and "
                f"use the gRPC address on its ready line. {tls} ({message})"
            )
        case StatusCode.UNAVAILABLE:
            return errors.UnavailableError(f"The connection to {target} broke. ({message})")
        case StatusCode.RESOURCE_EXHAUSTED:
            return errors.RequestTooLargeError(f"{message}. Send less at once.")
    return errors.InstepError(f"The call to {target} failed with {call.code().name}: {message}")


def _detail(call: Any, wanted: Any) -> Any:
    """Fills `wanted` from the status, if that carries one of its type."""
    for key, value in call.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(wanted)
    return wanted
