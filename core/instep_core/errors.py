"""Every failure that a user or operator is meant to read.

Errors cross process boundaries inside reports, so each must survive pickling.
"""

API_NAMES_HEADER = "instep-api-names"
"""gRPC metadata that makes errors name the Python API's arguments instead of proto fields."""


class InstepError(Exception):
    """A failure whose message says what was found, what was expected and what to do."""


class ConfigError(InstepError):
    """The server cannot start with these settings or this model."""


class InvalidRequestError(InstepError):
    """The request is wrong, and sending it again will not help."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and its answer, do not fit the context."""


class RequestTooLargeError(InvalidRequestError):
    """The request is past a stated size limit."""


class ModelNotFoundError(InvalidRequestError):
    """The request names a model that is not served here."""


class NotFoundError(InvalidRequestError):
    """The request names something that does not exist, or no longer does."""


class ConflictError(InvalidRequestError):
    """The request expects another state than the one that is stored."""


class AuthenticationError(InstepError):
    """The server needs an API key, and the request has none that it knows."""


class PermissionDeniedError(InstepError):
    """The caller may not administer, or its origin or host name is not allowed."""


class RetryableError(InstepError):
    """The same request may succeed after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OverloadedError(RetryableError):
    """The queue is full."""


class UnavailableError(RetryableError):
    """No worker can serve now: the cluster is starting or draining, or has lost its workers."""


class EngineError(InstepError):
    """A worker could not compute this request. Other requests go on."""


class PositionError(EngineError):
    """A step plan disagreed with what a sequence's position table stores."""


class DeviceFullError(EngineError):
    """A step ran out of device memory. A smaller one may not."""


class DeviceFaultError(InstepError):
    """The device, or another rank, can no longer be trusted, so the worker must be replaced."""


def quote(value: object, limit: int = 60) -> str:
    """A caller's value, made short and printable for an error message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
