"""Reads a batch file: one request on each line."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from instep_core.errors import InvalidRequestError, RequestTooLargeError

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"

_ENVELOPE = ("custom_id", "method", "url", "body")
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_UNDECODABLE = "\udfff"


def _mark_undecodable(error: Any) -> tuple[str, int]:
    """Decoded text has no lone surrogates, so one can mark a bad line and spare the others."""
    return _UNDECODABLE, error.end


codecs.register_error("instep.mark", _mark_undecodable)


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    custom_id: Any = None
    route: str = ""
    body: bytes = b""
    error: InvalidRequestError | None = None


def read_lines(file: io.BufferedReader, limit: int) -> Iterator[Line]:
    """Every line that is not blank. One past `limit` characters is refused, and never held."""
    text = io.TextIOWrapper(file, _encoding(file.peek(4)[:4]), "instep.mark")
    number = 0
    while line := text.readline(limit + 1):
        number += 1
        if len(line) > limit and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(limit)
            problem = f"The line is longer than the limit of {limit} characters."
            yield Line(number, error=RequestTooLargeError(problem))
        # Files that were joined have a mark at the start of each. DOS ends a file with Ctrl-Z.
        elif line := line.lstrip("\ufeff").rstrip("\x1a").strip():
            yield _read_line(number, line)
    text.detach()  # Or dropping it would close the file.


def _encoding(start: bytes) -> str:
    for marks, encoding in _MARKS:
        if start.startswith(marks):
            return encoding
    # A file begins with a brace or a space, so a zero byte gives away UTF-16 without a mark.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start.find(0), "utf-8")


def _read_line(number: int, line: str) -> Line:
    custom_id = None
    try:
        request = _parse(line)
        custom_id = request.pop("custom_id", None)
        route, body = _unwrap(request) if "body" in request else (None, request)
        route = route or _route_of(body)
        # A file cannot stream, and the whole answer has the same bits.
        whole = {key: body[key] for key in body if key not in ("stream", "stream_options")}
        return Line(number, custom_id, route, dump(whole))
    except InvalidRequestError as error:
        return Line(number, custom_id, error=error)
    except RecursionError:
        return Line(number, error=InvalidRequestError("The line is nested too deeply."))


def dump(document: object) -> bytes:
    """A lone surrogate comes out as its JSON escape."""
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _parse(line: str) -> dict[str, Any]:
    if _UNDECODABLE in line:
        column = line.index(_UNDECODABLE) + 1
        raise InvalidRequestError(f"Column {column} is not valid Unicode. Save the file as UTF-8.")
    try:
        request = json.loads(line)
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            f"The line is not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}. "
            "Write each request as one object on one line."
        ) from None
    except ValueError:
        raise InvalidRequestError("The line has an integer with thousands of digits.") from None
    if not isinstance(request, dict):
        raise InvalidRequestError("The line is not a JSON object. Write one request on each line.")
    if not isinstance(request.get("custom_id"), str | int | None):
        raise InvalidRequestError("custom_id must be a string or an integer.", "custom_id")
    return request


def _unwrap(envelope: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    for key in envelope:
        if key not in _ENVELOPE:
            expected = f"expected only {', '.join(_ENVELOPE)}. Put options in the body."
            raise InvalidRequestError(f"The line has {key!r:.80} beside its body; {expected}")
    for key, allowed in {"method": ("POST",), "url": (CHAT, COMPLETION)}.items():
        if envelope.get(key) not in (None, *allowed):
            problem = f"is {envelope[key]!r:.80}; expected {' or '.join(allowed)}."
            raise InvalidRequestError(f"{key} {problem}", key)
    if not isinstance(envelope["body"], dict):
        raise InvalidRequestError(f"body is {envelope['body']!r:.80}; expected an object.", "body")
    return envelope.get("url"), envelope["body"]


def _route_of(body: dict[str, Any]) -> str:
    chat = body.get("messages") is not None
    if chat == (body.get("prompt") is not None):
        found = "both" if chat else "neither"
        raise InvalidRequestError(f"Expected one of messages and prompt; the request has {found}.")
    return CHAT if chat else COMPLETION
