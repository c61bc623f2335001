"""For routes whose body may be left out."""

from fastapi import Request

from instep_router.frontends.http.shared.objects import Json


def with_optional_body(request: Request) -> Request:
    """A request without a body reads as an empty object."""

    async def empty_object() -> Json:
        # Left unread, the empty body would be taken for the caller's disconnect.
        return {**await request.receive(), "body": b"{}"}

    headers = request.headers
    if "transfer-encoding" not in headers and not int(headers.get("content-length", 0)):
        return Request(request.scope, empty_object)
    return request
