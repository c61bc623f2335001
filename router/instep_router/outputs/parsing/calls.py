"""Reads one tool call in each syntax."""

import re
from typing import Protocol

from instep_router.outputs.parameters import Parameters
from instep_router.outputs.parsing.raw_strings import copy_raw_string
from instep_router.outputs.parsing.reader import MalformedError, Reading, TextReader, Write
from instep_router.outputs.parsing.tag_arguments import TagReader
from instep_router.outputs.parsing.values import copy_members, copy_value, read_key, read_string
from instep_router.prompts.chat.formats.description import (
    NAME,
    NAME_CHARACTERS,
    CallFormat,
    CallKeys,
    split_slots,
)
from instep_router.types.messages import Tool

_NAME = re.compile(f"{NAME_CHARACTERS}*")
_ID = re.compile(r"[\w-]*")


class CallSink(Protocol):
    def begin_call(self, name: str) -> Tool:
        """Raises MalformedError if no such tool was offered."""

    def add_arguments(self, text: str) -> None: ...


def name_member(keys: CallKeys, name: str) -> str:
    """A pattern for the name in a JSON call, from which on a grammar holds a strict tool's call."""
    return rf'"{keys.name}"[ \n]*:[ \n]*"{name.replace(".", "[.]")}"'


def read_call(reader: TextReader, sink: CallSink, form: CallFormat) -> Reading[None]:
    if form.keys:
        yield from _json_call(reader, sink, form.keys)
        return
    name = yield from _read_start(reader, form.start)
    match form.syntax:
        case "json":
            yield from reader.space()
            if not (yield from reader.ahead("{", '"')):
                raise MalformedError
            sink.begin_call(name)
            yield from _json_arguments(reader, sink.add_arguments)
        case "tags":
            yield from _tag_arguments(reader, sink, form, name)
        case "gemma":
            yield from reader.expect("{")
            sink.begin_call(name)
            yield from copy_members(reader, sink.add_arguments)
        case "python" | "raw_python":
            yield from _python_arguments(reader, sink, name, raw=form.syntax == "raw_python")
    # The arguments are whole, so an end that is missing or doubled leaves one reading.
    while end := form.end.strip():
        if not (yield from reader.accept_words(end)):
            if reader.starved and form.syntax == "json":
                reader.drop_rest()
            return


def _read_start(reader: TextReader, start: str) -> Reading[str]:
    """Returns the tool's name."""
    names = set()
    text, *rest = split_slots(start)
    matches = yield from reader.accept_words(text)
    for slot, text in zip(rest[::2], rest[1::2], strict=True):
        if not matches:
            break
        yield from reader.space()
        before = reader.mark()
        found = yield from reader.run(_NAME if slot == NAME else _ID)
        if text and text[0] in found:  # As the colon in Kimi's `functions.NAME:0`.
            reader.rewind(before)
            found = yield from reader.accept(found.rpartition(text[0])[0])
        if slot == NAME:
            names.add(found)
        matches = yield from reader.accept_words(text)
    if not matches or len(names) != 1:
        raise MalformedError
    return names.pop()


def _json_call(reader: TextReader, sink: CallSink, keys: CallKeys) -> Reading[None]:
    start = reader.mark()

    def begin(name: str) -> None:
        strict = sink.begin_call(name).strict
        if strict and not re.search(name_member(keys, name), reader.since(start)):
            raise MalformedError

    yield from reader.expect("{")
    yield from reader.accept("{")  # Qwen 2.5's first template shows the braces doubled.
    name: str | None = None
    early: list[str] = []  # Arguments that come before the name.
    seen_arguments, more = False, True
    while more:
        key = yield from read_key(reader)
        yield from reader.expect(":")
        if key == keys.name and name is None:
            name = yield from read_string(reader)
        elif key in (keys.arguments, "arguments", "parameters") and not seen_arguments:
            seen_arguments = True
            if name is None:
                yield from _json_arguments(reader, early.append)
            else:
                begin(name)
                yield from _json_arguments(reader, sink.add_arguments)
        elif key in keys.others:
            yield from copy_value(reader, lambda _: None)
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


def _python_arguments(reader: TextReader, sink: CallSink, name: str, *, raw: bool) -> Reading[None]:
    yield from reader.expect("(")
    tool = sink.begin_call(name)

    def copy(reader: TextReader, write: Write, depth: int) -> Reading[None]:
        yield from reader.space()
        if raw and (yield from reader.accept("'")):
            yield from copy_raw_string(reader, write, Parameters(tool.parameters).names)
        else:
            yield from copy_value(reader, write, depth)

    yield from copy_members(reader, sink.add_arguments, equals="=", close=")", copy=copy)


def _tag_arguments(
    reader: TextReader, sink: CallSink, form: CallFormat, name: str
) -> Reading[None]:
    tags = TagReader(reader, form)
    if form.start.rstrip().endswith(NAME):  # Then only what follows shows that this is a call.
        yield from reader.space()
        if not (yield from reader.ahead(*tags.after_value)):
            raise MalformedError
    tool = sink.begin_call(name)
    yield from reader.space()
    doubled = form.start.strip().replace(NAME, name) if form.head in form.openings else ""
    if not (yield from reader.accept(doubled)) and reader.starved:
        raise MalformedError
    yield from tags.copy_arguments(sink.add_arguments, Parameters(tool.parameters))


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
