"""OpenAI's error object, which is the frontend's default."""

from instep_router.frontends.error_table import Failure
from instep_router.frontends.http.shared.objects import Json


def error_object(failure: Failure) -> Json:
    return {
        "error": {
            "message": failure.message,
            "type": failure.type,
            "param": failure.field,
            "code": failure.code,
        }
    }
