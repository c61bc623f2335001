"""Rewrites a value as JSON while it arrives: from JSON, from Python or from Gemma's notation."""

import json
import re
import sys
from collections.abc import Callable

from instep_router.outputs.parsing.reader import MalformedError, Reading, TextReader, Write
from instep_router.prompts.chat.formats.description import GEMMA_QUOTE
from instep_router.prompts.chat.json_data import MAX_NESTING

_QUOTES = ('"', "'", GEMMA_QUOTE)
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEYS = {
    ":": re.compile(r'[^:,{}<>"\n]*'),
    "=": re.compile(r"""[^=,{}()\[\]<>"'\n]*"""),
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile("[0-9a-fA-F]+")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class StringWriter:
    """Writes pieces of text as they stand inside a JSON string, and remembers how they end."""

    def __init__(self, write: Write, last: str = "") -> None:
        self._write = write
        self.last = last
        """The last character that was written."""

    def __call__(self, text: str) -> None:
        self.last = text[-1:] or self.last
        self._write(escaped(text))


def copy_value(reader: TextReader, write: Write, depth: int = 0) -> Reading[None]:
    if depth > MAX_NESTING:
        raise MalformedError
    yield from reader.space()
    if (yield from reader.accept("{")):
        yield from copy_members(reader, write, depth=depth)
    elif (yield from reader.accept("[")):
        yield from _copy_items(reader, write, depth)
    elif quote := (yield from reader.accept(*_QUOTES)):
        yield from _copy_string(reader, write, quote)
    else:
        cut_in_quote = reader.starved
        word = yield from reader.run(_WORD)
        reader.starved |= cut_in_quote
        word = _WORDS.get(word, word)
        if word not in _WORDS.values() and not _NUMBER.fullmatch(word):
            raise MalformedError
        write(word)


def copy_members(
    reader: TextReader,
    write: Write,
    *,
    equals: str = ":",
    close: str = "}",
    depth: int = 0,
    copy: Callable[[TextReader, Write, int], Reading[None]] = copy_value,
) -> Reading[None]:
    """An object whose opening bracket has been read."""
    write("{")
    yield from reader.space()
    more = not (yield from reader.accept(close))
    while more:
        key = yield from read_key(reader, equals)
        yield from reader.expect(equals)
        write(f'"{escaped(key)}": ')
        yield from copy(reader, write, depth + 1)
        if more := (yield from _read_separator(reader, close)):
            write(", ")
    write("}")


def _read_separator(reader: TextReader, close: str) -> Reading[bool]:
    """Whether another item follows. The last may have a comma, as in Python."""
    if (yield from reader.expect(",", close)) == close:
        return False
    yield from reader.space()
    return not (yield from reader.accept(close))


def read_key(reader: TextReader, equals: str = ":") -> Reading[str]:
    yield from reader.space()
    if (yield from reader.peek()) in ('"', "'", "<"):
        return (yield from read_string(reader))
    if not (key := (yield from reader.run(_BARE_KEYS[equals])).rstrip()):
        raise MalformedError
    return key


def read_string(reader: TextReader) -> Reading[str]:
    pieces: list[str] = []
    yield from _copy_string(reader, pieces.append, (yield from reader.expect(*_QUOTES)))
    text: str = json.loads("".join(pieces))
    return text.encode(errors="replace").decode()  # An escape may stand for half a character.


def _copy_items(reader: TextReader, write: Write, depth: int) -> Reading[None]:
    write("[")
    yield from reader.space()
    more = not (yield from reader.accept("]"))
    while more:
        yield from copy_value(reader, write, depth + 1)
        if more := (yield from _read_separator(reader, "]")):
            write(", ")
    write("]")


def _copy_string(reader: TextReader, write: Write, quote: str) -> Reading[None]:
    markers = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    write('"')
    while (yield from reader.copy_through(markers, StringWriter(write))) != quote:
        write((yield from _read_escape(reader)))
    write('"')


def _read_escape(reader: TextReader) -> Reading[str]:
    letter = yield from reader.character()
    if letter in _HEX_DIGITS:
        digits = ""
        for _ in range(_HEX_DIGITS[letter]):
            digits += yield from reader.character()
        if not _HEX.fullmatch(digits) or int(digits, 16) > sys.maxunicode:
            raise MalformedError
        return json.dumps(chr(int(digits, 16)))[1:-1] if letter == "U" else "\\u" + digits.zfill(4)
    if letter in '"\\/bfnrt':
        return "\\" + letter
    # As in Python, a backslash that escapes nothing stands for itself.
    return letter if letter == "'" else escaped("\\" + letter)
