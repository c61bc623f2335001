"""Reads one tool call in each syntax."""

import re
from collections.abc import Callable
from functools import partial
from typing import Protocol

from instep_router.outputs.dialects import GEMMA, NAME_CHARACTERS, XML
from instep_router.outputs.parameters import Parameters
from instep_router.outputs.parsing.raw_strings import copy_raw_string
from instep_router.outputs.parsing.reader import MalformedError, Reading, TextReader, Write
from instep_router.outputs.parsing.values import copy_members, copy_value, read_key, read_string
from instep_router.outputs.parsing.xml_arguments import FUNCTION_END, copy_arguments
from instep_router.types.messages import Tool

_NAME = re.compile(f"{NAME_CHARACTERS}*")


class CallSink(Protocol):
    def begin_call(self, name: str) -> Tool:
        """Raises MalformedError if no such tool was offered."""

    def add_arguments(self, text: str) -> None: ...


def name_member(name: str) -> str:
    """A pattern for the name in a JSON call, from which on a grammar holds a strict tool's call."""
    return rf'"name"[ \n]*:[ \n]*"{name.replace(".", "[.]")}"'


def _json_call(reader: TextReader, sink: CallSink) -> Reading[None]:
    start = reader.mark()

    def begin(name: str) -> None:
        if sink.begin_call(name).strict and not re.search(name_member(name), reader.since(start)):
            raise MalformedError

    yield from reader.expect("{")
    yield from reader.accept("{")  # Qwen 2.5's first template shows the braces doubled.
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
                begin(name)
                yield from _json_arguments(reader, sink.add_arguments)
        elif key != "type" or (yield from read_string(reader)) != "function":
            raise MalformedError
        more = (yield from reader.expect(",", "}")) == ","
    if name is None:
        raise MalformedError
    if early or not seen_arguments:
        begin(name)
        sink.add_arguments("".join(early) or "{}")


def _json_arguments(reader: TextReader, write: Write) -> Reading[None]:
    yield from reader.space()
    if (yield from reader.accept("{")):
        yield from copy_members(reader, write)
        return
    text = _as_json((yield from read_string(reader)))
    if text is None or not text.startswith("{"):
        raise MalformedError
    write(text)


def _python_call(reader: TextReader, sink: CallSink, *, raw: bool = False) -> Reading[None]:
    yield from reader.space()
    name = yield from reader.run(_NAME)
    yield from reader.expect("(")
    tool = sink.begin_call(name)

    def copy(reader: TextReader, write: Write, depth: int) -> Reading[None]:
        yield from reader.space()
        if raw and (yield from reader.accept("'")):
            yield from copy_raw_string(reader, write, Parameters(tool.parameters).names)
        else:
            yield from copy_value(reader, write, depth)

    yield from copy_members(reader, sink.add_arguments, equals="=", close=")", copy=copy)


def _gemma_call(reader: TextReader, sink: CallSink) -> Reading[None]:
    yield from reader.expect(GEMMA.head)
    name = yield from reader.run(_NAME)
    yield from reader.expect("{")
    sink.begin_call(name)
    yield from copy_members(reader, sink.add_arguments)


def _xml_call(reader: TextReader, sink: CallSink) -> Reading[None]:
    yield from reader.expect(XML.head)
    name = yield from reader.run(_NAME)
    yield from reader.expect(">")
    tool = sink.begin_call(name)
    yield from reader.space()
    if not (yield from reader.accept(f"{XML.head}{name}>")) and reader.starved:
        raise MalformedError
    yield from copy_arguments(reader, sink.add_arguments, Parameters(tool.parameters))
    end = reader.mark()
    while (yield from reader.accept(FUNCTION_END)):
        end = reader.mark()
        yield from reader.space()
    reader.rewind(end)


def _as_json(text: str) -> str | None:
    """None unless the whole text is one value."""
    reader = TextReader()
    reader.feed(text.strip())
    reader.ended = True
    pieces: list[str] = []
    try:
        next(copy_value(reader, pieces.append), None)
    except MalformedError:
        return None
    return "".join(pieces) if reader.taken() == text.strip() else None


READ_CALL: dict[str, Callable[[TextReader, CallSink], Reading[None]]] = {
    "json": _json_call,
    "xml": _xml_call,
    "python": _python_call,
    "raw_python": partial(_python_call, raw=True),
    "gemma": _gemma_call,
}
