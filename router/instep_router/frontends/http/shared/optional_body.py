"""For routes whose body may be left out."""

from fastapi import Request

from instep_router.frontends.http.shared.objects import Json


def with_optional_body(request: Request) -> Request:
    """A request without a body reads as an empty object."""
    headers = request.headers
    if "transfer-encoding" not in headers and not int(headers.get("content-length", 0)):
        return Request(request.scope, _empty_object)
    return request


async def _empty_object() -> Json:
    return {"type": "http.request", "body": b"{}"}
