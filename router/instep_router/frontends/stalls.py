"""What counts as a stalled caller, and what such a caller is told."""

from instep_core.errors import InvalidRequestError, UnavailableError

SLOWEST_BYTES_PER_SECOND = 1024
"""Or a byte now and then would hold a connection for ever."""


def upload_stalled(patience: float) -> InvalidRequestError:
    return InvalidRequestError(
        f"The request stopped arriving, and the server waits {patience:g} seconds "
        "(--client-timeout). Send it again."
    )


def reader_stalled(patience: float) -> UnavailableError:
    return UnavailableError(
        f"The answer was left unread for {patience:g} seconds (--client-timeout), so the server "
        "stopped it. Resume it, or send it again."
    )
