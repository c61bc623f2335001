"""Compares rendered texts without cutting through a tag or a word."""

import re
from os.path import commonprefix

TAG = re.compile(r"<[^<>\s\ue000-\ue003]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Its tags, its words and its other characters."""
    return _ATOM.findall(text)


def common_start(first: str, second: str) -> str:
    return "".join(commonprefix([atoms(first), atoms(second)]))  # noqa: RUF071


def common_end(first: str, second: str) -> str:
    shared = commonprefix([atoms(first)[::-1], atoms(second)[::-1]])  # noqa: RUF071
    return "".join(reversed(shared))


def common_marker(first: str, second: str) -> str:
    """Their common start, less a last phrase that goes on differently, as `to=` does."""
    shared = common_start(first, second)
    goes_on = first[len(shared) :][:1].isalnum()
    return re.sub(r"(?<=\s)[^\s<>\[\]]+\Z", "", shared) if goes_on else shared


def without_start(text: str, other: str) -> str:
    """What follows the start that it shares with `other`."""
    return text.removeprefix(common_start(text, other))


def padded(text: str) -> tuple[str, str, str]:
    """The white space before it, the rest, and the white space after it."""
    body = text.strip()
    before, _, after = text.partition(body) if body else (text, "", "")
    return before, body, after
