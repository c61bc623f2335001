"""Why an actor ended, in one line."""

import textwrap

from ray.exceptions import RayError, RayTaskError

from instep_core.errors import InstepError


class StallError(InstepError):
    """An actor is alive, or may be, but gets nothing done."""


def explain(error: RayError, subject: str) -> InstepError:
    """Ray's own message is a traceback, or a page of guesses."""
    if not isinstance(error, RayTaskError):
        return InstepError(
            f"{subject} died: it crashed, was killed, ran out of memory or lost its machine."
        )
    if isinstance(error.cause, InstepError):
        return error.cause
    return InstepError(f"{subject} failed with {type(error.cause).__name__}: {error.cause}")


def one_line(error: Exception) -> str:
    return textwrap.shorten(str(error), 300) or type(error).__name__
