"""Reads arguments written as `<parameter=key>value</parameter>`, and rewrites them as JSON.

A string is bare text, with no quotes and no escapes. So only the schema can tell 12 from "12",
and only what follows a tag can tell it from text that spells one.
"""

import json
import re

from instep_router.outputs.dialects import XML
from instep_router.outputs.parameters import Branch, Parameters
from instep_router.outputs.parsing.reader import MalformedError, Reading, TextReader, Write
from instep_router.outputs.parsing.values import copy_value, escaped

VALUE_START = "<parameter="
VALUE_END = "</parameter>"
FUNCTION_END = "</function>"
WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}

_AFTER_VALUE = (VALUE_START, FUNCTION_END, XML.close)
_KEY = re.compile(r"[^<>\n]*")


def copy_arguments(reader: TextReader, write: Write, parameters: Parameters) -> Reading[None]:
    """Up to the tag that ends the call."""
    write("{")
    seen: set[str] = set()
    yield from reader.space()
    while not (yield from reader.ahead(FUNCTION_END, XML.close)):
        cut_in_tag = reader.starved
        if not (yield from reader.accept(VALUE_START)):
            reader.starved |= cut_in_tag
            raise MalformedError
        key = yield from reader.run(_KEY)
        if (yield from reader.character()) != ">" or key in seen:
            raise MalformedError
        write(f'{", " if seen else ""}"{escaped(key)}": ')
        seen.add(key)
        own_lines = bool((yield from reader.accept("\n")))
        start = reader.mark()
        branches = parameters.branches(key)
        if value := (yield from _typed_value(reader, key, branches)):
            write(value)
        else:
            # If the output ends in what may be another type, none of it must leave as a string.
            pieces: list[str] = []
            undecided = reader.starved or not any("string" in one.types for one in branches)
            reader.rewind(start)
            copy = pieces.append if undecided else write
            yield from _copy_text(reader, copy, own_lines, parameters.names, seen)
            write("".join(pieces))
        yield from reader.space()
    write("}")


def _typed_value(reader: TextReader, key: str, branches: list[Branch]) -> Reading[str | None]:
    """The value as JSON, unless it is text."""
    types = {name for branch in branches for name in branch.types}
    pieces: list[str] = []
    try:
        if "string" not in types:
            # No tag can be part of such a value, so one too many or too few does no harm.
            yield from reader.space()
            yield from reader.accept(f"{VALUE_START}{key}>")
            yield from copy_value(reader, pieces.append)
            yield from reader.space()
            if closed := (yield from reader.accept(VALUE_END)):
                # After a blank line it would close an empty value, whose opening is missing.
                yield from reader.accept(VALUE_END, "\n" + VALUE_END)
                yield from reader.space()
            if (yield from reader.ahead(*_AFTER_VALUE)) or (closed and reader.starved):
                return "".join(pieces)
            return None
        first = yield from reader.peek()
        if types == {"string"} or first in "\"'<" or first.isspace():
            return None
        start = reader.mark()
        yield from copy_value(reader, pieces.append)
        text, value = reader.since(start), "".join(pieces)
        if not (yield from reader.accept("\n" + VALUE_END, VALUE_END)):
            return None
        yield from reader.space()
        ends = yield from reader.ahead(*_AFTER_VALUE)
        return value if ends and _means_value(text, value, branches) else None
    except MalformedError:
        return None


def _means_value(text: str, value: str, branches: list[Branch]) -> bool:
    """Whether `text`, which can be a string or the JSON `value`, was meant as the latter."""
    try:
        parsed = json.loads(value if text in (*WORDS["boolean"], *WORDS["null"]) else text)
    except ValueError:
        return False
    if any(text in (branch.choices or ()) for branch in branches):
        return False
    # A template writes no number as 1.10.
    if type(parsed) in (int, float) and str(parsed) != text and any(b.any_text for b in branches):
        return False
    return any(branch.admits(parsed) for branch in branches)


def _copy_text(
    reader: TextReader, write: Write, own_lines: bool, declared: set[str], seen: set[str]
) -> Reading[None]:
    """Through the closing tag. Fails at a tag that may as well be the sign of a missing one."""
    last = "\n"

    def copy(text: str) -> None:
        nonlocal last
        last = text[-1:] or last
        write(escaped(text))

    write('"')
    while True:
        tag = yield from reader.copy_through(("\n" + VALUE_END, VALUE_END, VALUE_START), copy)
        starts_line = not own_lines or last == "\n" or tag[0] == "\n"
        after = reader.mark()
        if tag == VALUE_START:
            key = yield from reader.run(_KEY)
            opens = yield from reader.accept(
                ">\n" if own_lines and not (starts_line and key in declared) else ">"
            )
            ambiguous = bool(opens) and (starts_line or key in declared or not declared)
        else:
            yield from reader.space()
            if (yield from reader.ahead(*_AFTER_VALUE)):
                break
            if reader.starved:
                raise MalformedError
            doubled = yield from reader.ahead(VALUE_END)
            ambiguous = starts_line and (doubled or not declared or bool(declared - seen))
        if ambiguous or reader.starved:
            raise MalformedError
        reader.rewind(after)
        copy(tag)
    write('"')
