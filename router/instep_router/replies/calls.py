"""Reads one tool call in each syntax."""

import json
import re
from collections.abc import Callable
from typing import Protocol

from instep_router.replies import parameters
from instep_router.replies.reader import MalformedError, Reader, Reading, Write
from instep_router.replies.values import copy_members, copy_value, escaped, read_key, read_string
from instep_router.text.messages import Tool

NAME_CHARACTERS = "[A-Za-z0-9_.:-]"
XML_VALUE_END = "</parameter>"

_NAME = re.compile(f"{NAME_CHARACTERS}*")
_XML_KEY = re.compile(r"[^>\n]*")


class CallSink(Protocol):
    def begin_call(self, name: str) -> Tool:
        """Raises MalformedError if no such tool was offered."""

    def add_arguments(self, text: str) -> None: ...


def _json_call(reader: Reader, sink: CallSink) -> Reading[None]:
    yield from reader.expect("{")
    name: str | None = None
    early: list[str] = []  # Arguments that come before the name.
    seen_arguments, more = False, True
    while more:
        key = yield from read_key(reader)
        yield from reader.expect(":")
        if key == "name" and name is None:
            name = yield from read_string(reader)
        elif key in ("arguments", "parameters") and not seen_arguments:
            seen_arguments = True
            if name is None:
                yield from _json_arguments(reader, early.append)
            else:
                sink.begin_call(name)
                yield from _json_arguments(reader, sink.add_arguments)
        elif key != "type" or (yield from read_string(reader)) != "function":
            raise MalformedError
        more = (yield from reader.expect(",", "}")) == ","
    if name is None:
        raise MalformedError
    if early or not seen_arguments:
        sink.begin_call(name)
        sink.add_arguments("".join(early) or "{}")


def _json_arguments(reader: Reader, write: Write) -> Reading[None]:
    yield from reader.space()
    if (yield from reader.accept("{")):
        yield from copy_members(reader, write)
        return
    text = _as_json((yield from read_string(reader)))
    if text is None or not text.startswith("{"):
        raise MalformedError
    write(text)


def _python_call(reader: Reader, sink: CallSink) -> Reading[None]:
    yield from reader.space()
    name = yield from reader.run(_NAME)
    yield from reader.expect("(")
    sink.begin_call(name)
    yield from copy_members(reader, sink.add_arguments, equals="=", close=")")


def _gemma_call(reader: Reader, sink: CallSink) -> Reading[None]:
    yield from reader.expect("call:")
    name = yield from reader.run(_NAME)
    yield from reader.expect("{")
    sink.begin_call(name)
    yield from copy_members(reader, sink.add_arguments)


def _xml_call(reader: Reader, sink: CallSink) -> Reading[None]:
    yield from reader.expect("<function=")
    name = yield from reader.run(_NAME)
    yield from reader.expect(">")
    tool = sink.begin_call(name)
    schemas = parameters.properties(tool)
    sink.add_arguments("{")
    separator = ""
    while (yield from reader.expect("<parameter=", "</function>")) == "<parameter=":
        key = yield from reader.run(_XML_KEY)
        if (yield from reader.character()) != ">":
            raise MalformedError
        sink.add_arguments(f'{separator}"{escaped(key)}": ')
        yield from _xml_value(reader, sink.add_arguments, schemas.get(key), tool)
        separator = ", "
    sink.add_arguments("}")


def _xml_value(reader: Reader, write: Write, schema: object, tool: Tool) -> Reading[None]:
    """Strings have no quotes here, so only the schema can tell 12 from "12"."""
    yield from reader.accept("\n")
    ends = ("\n" + XML_VALUE_END, XML_VALUE_END)
    if parameters.is_any(schema, "string") or parameters.text_choices(schema):
        write('"')
        yield from reader.copy_through(ends, lambda text: write(escaped(text)))
        write('"')
        return
    pieces: list[str] = []
    yield from reader.copy_through(ends, pieces.append)
    text = "".join(pieces)
    value = _as_json(text)
    # Only the type matters, and Python refuses integers of thousands of digits.
    if value and parameters.fits_better_than_text(json.loads(value, parse_int=float), schema, tool):
        write(value)
    else:
        write(f'"{escaped(text)}"')


def _as_json(text: str) -> str | None:
    """None unless the whole text is one value."""
    reader = Reader()
    reader.feed(text.strip())
    reader.ended = True
    pieces: list[str] = []
    try:
        next(copy_value(reader, pieces.append), None)
    except MalformedError:
        return None
    return "".join(pieces) if reader.taken() == text.strip() else None


READ_CALL: dict[str, Callable[[Reader, CallSink], Reading[None]]] = {
    "json": _json_call,
    "xml": _xml_call,
    "python": _python_call,
    "gemma": _gemma_call,
}
