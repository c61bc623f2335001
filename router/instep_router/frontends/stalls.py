"""What counts as a stalled caller, and what such a caller is told."""

from instep_core.errors import InvalidRequestError, UnavailableError

SLOWEST_BYTES_PER_SECOND = 1024
"""A slower caller counts as stalled, so that a trickle cannot hold a connection for ever."""


def upload_stalled(timeout: float) -> InvalidRequestError:
    return InvalidRequestError(
        f"The request stopped arriving, and the server waits {timeout:g} seconds "
        "(--client-timeout). Send it again."
    )


def reader_stalled(timeout: float) -> UnavailableError:
    return UnavailableError(
        f"The answer was left unread for {timeout:g} seconds (--client-timeout), so the server "
        "stopped it. Resume it, or send it again."
    )
