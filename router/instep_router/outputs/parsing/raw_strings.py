"""Reads Python calls whose strings stand between apostrophes with nothing escaped."""

import re

from instep_router.outputs.parsing.reader import MalformedError, Reading, TextReader, Write
from instep_router.outputs.parsing.values import StringWriter
from instep_router.prompts.chat.formats.description import NAME_CHARACTERS

_WORD = re.compile(f"{NAME_CHARACTERS}*")


def copy_raw_string(reader: TextReader, write: Write, declared: set[str]) -> Reading[None]:
    """From after the first apostrophe. It ends at one that the rest of a call follows."""
    copy = StringWriter(write)
    quoting = False  # Whether the text has opened a quotation of its own.
    write('"')
    while True:
        yield from reader.copy_through(("'",), copy)
        after = reader.mark()
        follows, name = yield from _what_follows(reader)
        reader.rewind(after)
        if follows and not quoting:
            if follows == "=" and declared and name not in declared:
                raise MalformedError  # Code such as `open(f'a', mode='r')` reads like this too.
            break
        if not quoting and (yield from reader.ahead(",")):
            raise MalformedError  # What follows may be a broken argument.
        if follows == "(" or (follows == "=" and (name in declared or not declared)):
            raise MalformedError  # It may end the quotation or the string.
        quoting = not quoting and not copy.last.isalnum()
        copy("'")
    write('"')


def _what_follows(reader: TextReader) -> Reading[tuple[str, str]]:
    """`=` and a keyword, `(` and a tool's name, `]` for the end of the calls, or nothing."""
    closed = yield from reader.accept(")")
    if closed and (yield from reader.accept("]", "<|")):
        return "]", ""
    if not reader.starved and (yield from reader.accept(",")):
        yield from reader.space()
        name = yield from reader.run(_WORD)
        if name and (sign := (yield from reader.accept("(" if closed else "="))):
            return sign, name
    return ("]" if reader.starved else ""), ""
