"""Finds how far an earlier run came, from its output."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from instep._cli.batch.batch_file import BatchLine
from instep_core.errors import InstepError

_RESULT_START = b'{"line":'
_BLANK = b" \t\r\n\x1a"  # DOS ends a file with Ctrl-Z.


@dataclass(slots=True)
class Earlier:
    """The results that are kept of an output file."""

    answered: int = 0
    failed: int = 0
    size: int = 0
    """In bytes. What follows them is written again."""


class _Result(NamedTuple):
    number: int
    """Its line in the output."""
    end: int
    """Where that line ends, in bytes."""
    request: tuple[object, object]
    """The line and the `custom_id` of the request that it answers."""
    status: int


def skip_answered(output: Path, lines: Iterator[BatchLine]) -> Earlier:
    """Takes one of `lines` for each result to keep, and checks that the two belong together.

    Results are written in the input's order, so they answer its first requests. Server errors
    at the end are not kept: a run whose worker has died writes one for every request left.
    """
    last = max((r.number for r in _read_results(output) if r.status < 500), default=0)
    earlier = Earlier()
    for result in takewhile(lambda r: r.number <= last, _read_results(output)):
        if (line := next(lines, None)) is None:
            raise _refusal(output, "it has more results than the input has requests")
        if result.request != (line.number, line.custom_id):
            raise _refusal(
                output,
                f"its line {result.number} answers {_named(*result.request)}, where the input "
                f"has {_named(line.number, line.custom_id)}",
            )
        earlier.size = result.end
        earlier.answered += result.status == 200
        earlier.failed += result.status != 200
    return earlier


def _read_results(output: Path) -> Iterator[_Result]:
    """An editor may have added a byte order mark, blank lines or carriage returns."""
    with output.open("rb") as file:
        if json.detect_encoding(file.peek(4)[:4]).startswith("utf-16"):
            raise _refusal(output, "it is not UTF-8", "Save it as UTF-8")
        end = 0
        for number, line in enumerate(file, 1):
            end += len(line)
            text = line.removeprefix(codecs.BOM_UTF8).strip(_BLANK)
            whole = line.endswith(b"\n")
            if b"\r" in text:
                raise _refusal(output, "its lines end in CR alone", "Save it with LF or CRLF")
            if not text or (not whole and _is_cut_result(text)):
                continue
            try:
                given = json.loads(text)
                request = given["line"], given["custom_id"]
                status = int(given["response"]["status_code"])
            except (ValueError, ArithmeticError, RecursionError, LookupError, TypeError):
                raise _refusal(output, f"its line {number} is not a result", "Mend it") from None
            if whole:  # Without its line break, the next result would be appended to it.
                yield _Result(number, end, request, status)


def _is_cut_result(text: bytes) -> bool:
    """After a power cut, a file may end in zeros."""
    return _RESULT_START.startswith(text.rstrip(b"\0")[: len(_RESULT_START)])


def _named(number: object, custom_id: object) -> str:
    return f"line {number!r:.20} with custom_id {custom_id!r:.80}"


def _refusal(
    output: Path, reason: str, advice: str = "Give the input of the run that wrote it"
) -> InstepError:
    return InstepError(
        f"Cannot resume from --output {str(output)!r}: {reason}. "
        f"{advice}, or choose another --output."
    )
