"""Reads text that is still arriving.

A parser is a generator, which yields when it cannot decide without more text. It never sees
where the text was cut, so its result cannot depend on that.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Write = Callable[[str], None]

_SPACE = re.compile(r"\s*")


def _earliest_and_longest(found: tuple[int, str]) -> tuple[int, int]:
    return found[0], -len(found[1])


class MalformedError(Exception):
    """The text does not follow the format."""


class TextReader:
    """A cursor over text that is still arriving."""

    def __init__(self) -> None:
        self.ended = False
        self.starved = False
        """Whether the text ended while the last question about it was still open."""
        self._unread = ""
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self._unread += text

    def taken(self) -> str:
        """All that was read since the last call."""
        text, self._taken = "".join(self._taken), []
        return text

    def mark(self) -> int:
        """A place to come back to. It is good until `taken` is called, which starts again at 0."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        self.put_back(self.since(mark))
        del self._taken[mark:]

    def put_back(self, text: str) -> None:
        self._unread = text + self._unread

    def drop_rest(self) -> None:
        self._unread = ""

    def rest(self) -> str:
        """Reads all that has arrived."""
        return self._take(len(self._unread))

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not self._unread and not self.ended:
            yield
        self.starved = not self._unread
        return self._unread[:1]

    def character(self) -> Reading[str]:
        if not (yield from self.peek()):
            raise MalformedError
        return self._take(1)

    def accept(self, *literals: str) -> Reading[str]:
        """Reads the first of `literals` that comes next, if any does."""
        cut_short = False
        for literal in filter(None, literals):
            while len(self._unread) < len(literal) and literal.startswith(self._unread):
                if self.ended:
                    cut_short = True
                    break
                yield
            if self._unread.startswith(literal):
                self.starved = False
                return self._take(len(literal))
        self.starved = cut_short
        return ""

    def ahead(self, *literals: str) -> Reading[bool]:
        """Whether one of `literals` comes next. Reads nothing."""
        start = self.mark()
        found = yield from self.accept(*literals)
        self.rewind(start)
        return bool(found)

    def expect(self, *literals: str) -> Reading[str]:
        """Skips white space first."""
        yield from self.space()
        if not (found := (yield from self.accept(*literals))):
            raise MalformedError
        return found

    def accept_words(self, text: str) -> Reading[bool]:
        """Reads `text` if it comes next, with any white space before each of its words."""
        start = self.mark()
        for word in text.split():
            yield from self.space()
            if not (yield from self.accept(word)):
                self.rewind(start)
                return False
        return True

    def space(self) -> Reading[str]:
        return (yield from self.run(_SPACE))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads as far as a pattern of the form `[...]*` matches."""
        pieces = []
        while True:
            found = characters.match(self._unread)
            assert found is not None
            pieces.append(self._take(found.end()))
            if self._unread or self.ended:
                self.starved = not self._unread
                return "".join(pieces)
            yield

    def copy_until(self, markers: tuple[str, ...], write: Write) -> Reading[str]:
        """Writes the text before the earliest marker, and reads that too. Nothing at the end."""
        try:
            return (yield from self.copy_through(markers, write))
        except MalformedError:
            write(self._take(len(self._unread)))
            return ""

    def copy_through(self, markers: tuple[str, ...], write: Write) -> Reading[str]:
        """Like `copy_until`, but one of the markers must come."""
        while True:
            found = [(at, text) for text in markers if (at := self._unread.find(text)) >= 0]
            at, marker = min(found, key=_earliest_and_longest, default=(len(self._unread), ""))
            undecided = self._first_unfinished(markers)
            if marker and (at < undecided or self.ended):
                write(self._take(at))
                self.starved = False
                return self._take(len(marker))
            write(self._take(undecided))
            if self.ended:
                self.starved = True
                raise MalformedError
            yield

    def _first_unfinished(self, markers: tuple[str, ...]) -> int:
        text = self._unread
        for start in range(max(len(text) - max(map(len, markers), default=0), 0), len(text)):
            rest = text[start:]
            if any(marker != rest and marker.startswith(rest) for marker in markers):
                return start
        return len(text)

    def _take(self, count: int) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        self._taken.append(text)
        return text
