"""Reads a batch file: one request on each line, or one JSON array of them."""

import codecs
import io
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from instep_core.errors import InstepError, InvalidRequestError, RequestTooLargeError

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"

_RERANK = "/v1/rerank"
_ROUTES = (CHAT, COMPLETION, "/v1/responses", "/v1/messages", "/v1/embeddings", _RERANK)
_ENVELOPE = ("custom_id", "method", "url", "body")
_MAX_ARRAY_CHARACTERS = 256 * 2**20
_UNDECODABLE = "\udfff"


def _mark_undecodable(error: Any) -> tuple[str, int]:
    """Marks bad bytes with a lone surrogate, which valid text lacks, so only their line fails."""
    return _UNDECODABLE, error.end


codecs.register_error("instep.mark", _mark_undecodable)


@dataclass(frozen=True, slots=True)
class BatchLine:
    """One request of a batch file, or the error that reading it gave."""

    number: int
    custom_id: Any = None
    route: str = ""
    body: bytes = b""
    error: InvalidRequestError | None = None


def read_lines(file: io.BufferedReader, limit: int) -> Iterator[BatchLine]:
    """Every line that is not blank. One past `limit` characters is refused, and never held.

    A file that opens with a bracket is one array, whose items are numbered as lines are.
    """
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "instep.mark")
    number, first = 0, True
    while line := text.readline(limit + 1):
        number += 1
        if first and line.lstrip().startswith("["):
            yield from _read_array("\n" * (number - 1) + line + text.read(_MAX_ARRAY_CHARACTERS))
            break
        first = first and line.isspace()
        if len(line) > limit and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(limit)
            problem = f"The line is longer than the limit of {limit} characters."
            yield BatchLine(number, error=RequestTooLargeError(problem))
        # Files that were joined each start with a byte order mark. DOS ends one with Ctrl-Z.
        elif line := line.lstrip("\ufeff").rstrip("\x1a").strip():
            yield _read_request(number, partial(_parse, line))
    text.detach()  # Or dropping it would close the file.


def _read_array(text: str) -> Iterator[BatchLine]:
    """Reads a file that is one JSON array. A syntax error loses every item, so it ends the run."""
    advice = "Mend it, or write one request on each line."
    if len(text) > _MAX_ARRAY_CHARACTERS:
        raise InstepError(
            f"The input is an array of more than {_MAX_ARRAY_CHARACTERS} characters. "
            "Write one request on each line, which has no such limit."
        )
    if (bad := text.find(_UNDECODABLE)) >= 0:
        number = text.count("\n", 0, bad) + 1
        raise InstepError(f"Line {number} is not valid Unicode. Save the file as UTF-8.")
    try:
        items = json.loads(text.rstrip().rstrip("\x1a"))
    except json.JSONDecodeError as error:
        raise InstepError(f"The input is not one JSON array: {error}. {advice}") from None
    except (ValueError, RecursionError):
        raise InstepError(
            f"The input has too deep an array or too long a number. {advice}"
        ) from None
    for number, item in enumerate(items, 1):
        yield _read_request(number, partial(_as_request, item))


def _read_request(number: int, parse: Callable[[], dict[str, Any]]) -> BatchLine:
    custom_id = None
    try:
        request = parse()
        custom_id = request.pop("custom_id", None)
        route, body = _unwrap(request) if "body" in request else (None, request)
        route = route or _route_of(body)
        # A file cannot stream, and the whole answer has the same bits.
        whole = {key: body[key] for key in body if key not in ("stream", "stream_options")}
        if route == "/v1/responses":
            whole["store"] = False  # Nothing could read it after the run.
        return BatchLine(number, custom_id, route, dump(whole))
    except InvalidRequestError as error:
        return BatchLine(number, custom_id, error=error)
    except RecursionError:
        return BatchLine(number, error=InvalidRequestError("The line is nested too deeply."))


def dump(document: object) -> bytes:
    """Compact JSON. A lone surrogate comes out as its JSON escape."""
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
    return _as_request(request)


def _as_request(record: object) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InvalidRequestError("The line is not a JSON object. Write one request on each line.")
    # A data frame gives every row all the columns, fills gaps with null or NaN, and then writes
    # that column's integers as floats.
    request = {key: value for key, value in record.items() if not _is_missing(value)}
    custom_id = request.get("custom_id")
    if isinstance(custom_id, float) and custom_id.is_integer() and abs(custom_id) < 2**53:
        request["custom_id"] = int(custom_id)
    elif not isinstance(custom_id, str | int | None):
        raise InvalidRequestError("custom_id must be a string or an integer.", "custom_id")
    return request


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _unwrap(envelope: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    for key in envelope:
        if key not in _ENVELOPE:
            expected = f"expected only {', '.join(_ENVELOPE)}. Put options in the body."
            raise InvalidRequestError(f"The line has {key!r:.80} beside its body; {expected}")
    for key, allowed in {"method": ("POST",), "url": _ROUTES}.items():
        if envelope.get(key) not in (None, *allowed):
            problem = f"is {envelope[key]!r:.80}; expected {' or '.join(allowed)}."
            raise InvalidRequestError(f"{key} {problem}", key)
    if not isinstance(envelope["body"], dict):
        raise InvalidRequestError(f"body is {envelope['body']!r:.80}; expected an object.", "body")
    return envelope.get("url"), envelope["body"]


def _route_of(body: dict[str, Any]) -> str:
    if body.get("documents") is not None and body.get("query") is not None:
        return _RERANK
    chat = body.get("messages") is not None
    if chat == (body.get("prompt") is not None):
        found = "both" if chat else "neither"
        raise InvalidRequestError(
            f"Expected one of messages and prompt; the request has {found}. A request for "
            'another route is written as {"url": "/v1/responses", "body": {...}}.'
        )
    return CHAT if chat else COMPLETION
