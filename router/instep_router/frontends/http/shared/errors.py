"""OpenAI's error object, which is the frontend's default."""

from instep_router.frontends.error_table import Failure
from instep_router.frontends.http.shared.objects import Json


def error_message(failure: Failure) -> str:
    """Agents shorten their history on an overflow, which they know by these words, not by code."""
    if failure.code == "context_length_exceeded":
        return f"{failure.message} The prompt is too long."
    return failure.message


def error_object(failure: Failure) -> Json:
    return {
        "error": {
            "message": error_message(failure),
            "type": failure.type,
            "param": failure.field,
            "code": failure.code,
        }
    }
