"""Reads arguments in tags, such as `<parameter=key>value</parameter>`, and rewrites them as JSON.

A string is bare text, with no quotes and no escapes. So only the schema or a mark in the tag can
tell 12 from "12", and only what follows a tag can tell it from text that spells one.
"""

import re
from dataclasses import dataclass

from instep_router.outputs.parameters import Branch, Parameters
from instep_router.outputs.parsing.bare_text import means_value
from instep_router.outputs.parsing.reader import MalformedError, Reading, TextReader, Write
from instep_router.outputs.parsing.values import StringWriter, copy_value, escaped
from instep_router.prompts.chat.formats.description import KEY, CallFormat
from instep_router.prompts.chat.json_data import MAX_NESTING


@dataclass(frozen=True, slots=True)
class _Member:
    """The argument whose value is being read."""

    opening: str
    """Its whole opening tag."""
    end: str
    followers: tuple[str, ...]
    """What may come after `end`."""
    own_lines: bool
    declared: set[str]
    seen: set[str]


class TagReader:
    """A reader of one call's arguments."""

    def __init__(self, reader: TextReader, form: CallFormat) -> None:
        assert form.tags is not None
        self._reader, self._tags = reader, form.tags
        self._start = form.tags.before_key.strip()
        self._key = re.compile(rf"[^<>\n{re.escape(form.tags.after_key.lstrip()[0])}]*")
        self._has_lines = form.tags.after_key.endswith("\n")
        self._call_ends = tuple(filter(None, (*form.end.split()[:1], form.close)))
        self.after_value = (self._start, *self._call_ends)

    def copy_arguments(self, write: Write, parameters: Parameters) -> Reading[None]:
        """Up to the tag that ends the call."""
        yield from self._copy_members(write, parameters, self._call_ends, 0)

    def _copy_members(
        self,
        write: Write,
        parameters: Parameters,
        ends: tuple[str, ...],
        depth: int,
        *,
        array: bool = False,
    ) -> Reading[None]:
        reader, tags = self._reader, self._tags
        write("[" if array else "{")
        seen: set[str] = set()
        yield from reader.space()
        while not (yield from reader.ahead(*ends)):
            cut_in_tag, start = reader.starved, reader.mark()
            if not (yield from reader.accept(self._start)):
                reader.starved |= cut_in_tag
                raise MalformedError
            key = yield from reader.run(self._key)
            marked_types = yield from self._read_after_key()
            if key != tags.item if array else key in seen:
                raise MalformedError
            write((", " if seen else "") + ("" if array else f'"{escaped(key)}": '))
            seen.add(key)
            member = _Member(
                opening=reader.since(start),
                end=tags.after_value.strip().replace(KEY, key),
                followers=(self._start, *ends),
                own_lines=self._has_lines and bool((yield from reader.accept("\n"))),
                declared=parameters.names,
                seen=seen,
            )
            branches = parameters.items() if array else parameters.branches(key)
            if marked_types:
                branches = [Branch(({"type": marked_types},))]
            nested = tags.item and (
                yield from self._copy_nested(
                    write, member, parameters.inside(branches), branches, depth
                )
            )
            if not nested:
                yield from self._copy_value(write, member, branches)
            yield from reader.space()
        write("]" if array else "}")

    def _read_after_key(self) -> Reading[list[str]]:
        """Returns the types that it marks the value with, if it does."""
        reader, tags, cut_short = self._reader, self._tags, False
        if (yield from reader.peek()).isspace() and not tags.after_key[0].isspace():
            raise MalformedError
        for text in dict.fromkeys((tags.after_key, *(text for _, text in tags.typed))):
            if (yield from reader.accept_words(text)):
                types = [name for name, marked in tags.typed if marked == text]
                return types or (["string"] if tags.typed else [])
            cut_short |= reader.starved
        reader.starved = cut_short
        raise MalformedError

    def _copy_nested(
        self, write: Write, member: _Member, inner: Parameters, branches: list[Branch], depth: int
    ) -> Reading[bool]:
        """Reads an array or an object that is made of tags. False if the value is neither."""
        reader = self._reader
        types = {name for branch in branches for name in branch.types}
        if (yield from reader.ahead(member.end)):
            if "string" in types or not types & {"array", "object"}:
                return False
            array = "array" in types
        elif reader.starved or depth > MAX_NESTING:
            raise MalformedError
        elif (yield from reader.ahead(self._start)):
            item = f"{self._start}{self._tags.item}{self._tags.after_key}"
            array = "array" in types and (yield from reader.ahead(item))
            if reader.starved:
                raise MalformedError
        else:
            return False
        yield from self._copy_members(write, inner, (member.end,), depth + 1, array=array)
        yield from reader.accept(member.end)
        return True

    def _copy_value(self, write: Write, member: _Member, branches: list[Branch]) -> Reading[None]:
        reader, quotes = self._reader, self._tags.quotes
        start = reader.mark()
        if quotes and (yield from reader.accept(quotes[0])):
            write('"')
            yield from reader.copy_through((quotes[1] + member.end,), StringWriter(write))
            write('"')
        elif quotes and reader.starved:
            raise MalformedError
        elif value := (yield from self._typed_value(member, branches)):
            write(value)
        else:
            # If the output ends in what may be another type, none of it must leave as a string.
            pieces: list[str] = []
            undecided = reader.starved or not any("string" in one.types for one in branches)
            reader.rewind(start)
            yield from self._copy_text(pieces.append if undecided else write, member)
            write("".join(pieces))

    def _typed_value(self, member: _Member, branches: list[Branch]) -> Reading[str | None]:
        """The value as JSON, unless it is text."""
        reader, end = self._reader, member.end
        types = {name for branch in branches for name in branch.types}
        pieces: list[str] = []
        try:
            if "string" not in types:
                # No tag can be part of such a value, so one too many or too few does no harm.
                yield from reader.space()
                yield from reader.accept(member.opening)
                yield from copy_value(reader, pieces.append)
                yield from reader.space()
                if closed := (yield from reader.accept(end)):
                    # After a blank line it would close an empty value, whose opening is missing.
                    if end not in member.followers and self._has_lines:
                        yield from reader.accept(end, "\n" + end)
                    yield from reader.space()
                if (yield from reader.ahead(*member.followers)) or (closed and reader.starved):
                    return "".join(pieces)
                return None
            first = yield from reader.peek()
            if types == {"string"} or first in "\"'<" or first.isspace():
                return None
            start = reader.mark()
            yield from copy_value(reader, pieces.append)
            text, value = reader.since(start), "".join(pieces)
            if not (yield from reader.accept(*self._endings(member))):
                return None
            yield from reader.space()
            ends = yield from reader.ahead(*member.followers)
            return value if ends and means_value(text, value, branches) else None
        except MalformedError:
            return None

    def _endings(self, member: _Member) -> tuple[str, ...]:
        return ("\n" + member.end, member.end) if self._has_lines else (member.end,)

    def _copy_text(self, write: Write, member: _Member) -> Reading[None]:
        """Through the closing tag. Fails at a tag that may as well be the sign of a missing one."""
        reader, own_lines, declared = self._reader, member.own_lines, member.declared
        copy = StringWriter(write, last="\n")
        write('"')
        while True:
            tag = yield from reader.copy_through((*self._endings(member), self._start), copy)
            starts_line = not own_lines or copy.last == "\n" or tag[0] == "\n"
            after = reader.mark()
            if tag == self._start:
                key = yield from reader.run(self._key)
                opens = yield from reader.accept(
                    self._tags.after_key
                    if own_lines and not (starts_line and key in declared)
                    else self._tags.after_key.split()[0]
                )
                ambiguous = bool(opens) and (starts_line or key in declared or not declared)
            else:
                yield from reader.space()
                if (yield from reader.ahead(*member.followers)):
                    break
                if reader.starved:
                    raise MalformedError
                doubled = yield from reader.ahead(member.end)
                unseen = declared - member.seen
                ambiguous = starts_line and (doubled or not declared or bool(unseen))
            if ambiguous or reader.starved:
                raise MalformedError
            reader.rewind(after)
            copy(tag)
        write('"')
