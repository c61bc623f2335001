"""Reads a request's JSON within the stated limits, and says plainly what is wrong with it."""

import asyncio
import json
import re
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import ClientDisconnect

from instep_core.errors import InvalidRequestError, RequestTooLargeError, quote
from instep_router.config import MAX_BYTES_BESIDE_IMAGES, MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from instep_router.frontends.body_memory import BYTES_PER_VALUE, BodyClaim
from instep_router.limits import pacing
from instep_router.limits.validation import too_much_beside_images

Schema = TypeVar("Schema", bound=BaseModel)

CLAIM = "instep.body_claim"
"""The key of a request's `BodyClaim` in its ASGI scope, if it came over the network."""

_LONGEST_FIELD = 120
_MAX_DATA_URLS = 1024
# Up to the opening quote of a data URL, or of the `data` in which Anthropic's API sends base64.
_IMAGE_START = re.compile(rb'"data(?::|(?P<member>"\s{0,8}:\s{0,8}"))')
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "an object",
    "float_type": "a number",
    "int_type": "an integer",
    "list_type": "an array",
    "model_type": "an object",
    "string_type": "a string",
    "string_unicode": "valid Unicode, without lone surrogates",
}


async def read_body(request: Request, schema: type[Schema], max_bytes: int) -> Schema:
    claim: BodyClaim | None = request.scope.get(CLAIM)
    body = await read_bytes(request, max_bytes, claim)
    if len(body) <= pacing.SMALL_BODY_BYTES:
        return _validate(schema, _parse(body))
    async with pacing.parsing(len(body)):
        began = asyncio.get_running_loop().time()
        document = _parse(body)
        if claim:
            claim.resize(len(body) + BYTES_PER_VALUE * body.count(b","))
        body.clear()
        await pacing.rest(began)
        # The schemas' own checks are Python, which lets the loop run in between.
        return await asyncio.to_thread(_validate, schema, document)


def _validate(schema: type[Schema], document: dict[str, Any]) -> Schema:
    _check_depth(document)
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False)[0]) from None


async def read_bytes(request: Request, max_bytes: int, claim: BodyClaim | None) -> bytearray:
    def refuse(size: str) -> RequestTooLargeError:
        return RequestTooLargeError(
            f"The request body has {size} bytes; the limit is {max_bytes}. Send less at once."
        )

    declared = int(request.headers.get("content-length", 0))
    if declared > max_bytes:
        raise refuse(str(declared))
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise refuse(f"at least {len(body)}")
            if claim:
                claim.resize(len(body))
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the body ended.") from None
    return body


def _without_images(body: bytearray) -> bytearray:
    """The body with its images emptied, which is what the limits on size and structure count.

    They are checked before parsing, since 32 MiB of short values would take 0.5 GiB and stall
    every stream.
    """
    if len(body) <= MAX_BYTES_BESIDE_IMAGES:
        return body
    kept, done = bytearray(), 0
    for _ in range(_MAX_DATA_URLS):
        if not (found := _IMAGE_START.search(body, done)):
            break
        start = found.end() - 1 if found["member"] else found.start()
        if (end := body.find(b'"', start + 1)) < 0:
            break
        kept += body[done:start]
        if found["member"]:  # A text document has `data` too.
            is_image = body.find(b" ", start, end) < 0
        else:
            is_image = kept[-128:].rstrip(b": \t\r\n").endswith(b'url"')
        kept += b'"' if is_image and body[end - 1] != ord("\\") else body[start:end]
        done = end
    if (size := len(kept) + len(body) - done) > MAX_BYTES_BESIDE_IMAGES:
        raise too_much_beside_images(size)
    return kept + body[done:]


def _check_containers(body: bytearray) -> None:
    def brackets(data: bytes | bytearray) -> int:
        return data.count(b"[") + data.count(b"{")

    if brackets(body) <= MAX_JSON_CONTAINERS:
        return
    # Once escaped backslashes and quotes are gone, every other piece between quotes is a string.
    pieces = bytes(body).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
    if (count := brackets(b"".join(pieces[::2]))) > MAX_JSON_CONTAINERS:
        raise InvalidRequestError(
            f"The request body has {count} arrays and objects; the limit is "
            f"{MAX_JSON_CONTAINERS}, nested at most {MAX_JSON_DEPTH} levels deep."
        )


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError(
        f"The request body is nested too deeply; the limit is {MAX_JSON_DEPTH} levels."
    )


def _parse(body: bytearray) -> dict[str, Any]:
    _check_containers(_without_images(body))
    try:
        # This parser lets NaN and lone surrogates through, so later checks can name their field.
        document = json.loads(body)
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"The request body is not valid JSON: {error}.") from None
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            f"The request body is not valid JSON: byte {error.start} is not UTF-8."
        ) from None
    except ValueError:
        raise InvalidRequestError(
            "The request body has an integer with thousands of digits; the limit is 64 bits."
        ) from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"The request body is {quote(document)}; expected a JSON object.")
    return document


def _check_depth(document: dict[str, Any]) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise _too_deep()


def _explain(detail: ErrorDetails) -> InvalidRequestError:
    cause = detail.get("ctx", {}).get("error")
    path = list(detail["loc"])
    if isinstance(cause, FieldError) and cause.name is not None:
        path.append(cause.name)
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    field = field[1:_LONGEST_FIELD].encode(errors="backslashreplace").decode()
    if isinstance(cause, FieldError):
        problem = cause.problem
    elif detail["type"] == "missing":
        problem = "is required."
    elif expected := _EXPECTED.get(detail["type"]):
        problem = f"is {quote(detail['input'])}; expected {expected}."
    else:
        problem = f"is {quote(detail['input'])}. {detail['msg']}."
    return InvalidRequestError(f"{field} {problem}", field)


class FieldError(ValueError):
    """Raised by a schema. `problem` completes a sentence that begins with the field's path."""

    def __init__(self, problem: str, name: str | None = None) -> None:
        super().__init__("invalid field")
        self.problem = problem
        self.name = name
