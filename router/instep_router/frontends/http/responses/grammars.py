"""Turns a custom tool's grammar into a schema's `pattern`, which every format of calls can hold."""

import json
import re
from collections.abc import Iterator

_MAX_CHARACTERS = 8192
_MAX_DEPTH = 32
_TOKEN = re.compile(
    r"""[ \t]+ | (?://|\#).* | ->[ \t]*\w+ | \n(?=\s*\|)
    | ( "(?:\\.|[^"\\\n])*+"i? | /(?:\\.|[^/\\\n])++/[a-z]* | \w+ | \{\d+(?:,\d*)?\} | \n | . )""",
    re.VERBOSE,
)
_COMMON = {
    "CR": r"\r",
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "LETTER": "[a-zA-Z]",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "WORD": "[a-zA-Z]+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in r"\.+*?()|[]{}^$"} | {"\n": r"\n"}
)
_CLOSING = {"(": ")", "[": "]"}


def grammar_pattern(syntax: str, definition: str) -> str | None:
    """None for Lark that has recursion or directives such as %ignore, or that is very long."""
    if syntax == "regex":
        bare = re.sub(r"^\^|(?<!\\)((?:\\\\)*)\$\Z", r"\1", definition)
        return f"^(?:{bare})$"
    if len(definition) > _MAX_CHARACTERS:
        return None
    try:
        return f"^{_LarkRules(definition).pattern('start', 0)}$"
    except ValueError:
        return None


class _LarkRules:
    """The rules of a grammar in Lark. What no regular expression can say raises ValueError."""

    def __init__(self, definition: str) -> None:
        self._patterns: dict[str, str] = {}
        self._bodies: dict[str, list[str]] = {}
        line: list[str] = []
        for token in filter(None, _TOKEN.findall(definition.replace("\r\n", "\n") + "\n")):
            if token == "\n":
                self._define(line)
                line = []
            else:
                line.append(token)

    def pattern(self, name: str, depth: int) -> str:
        if name not in self._patterns:
            # A rule is removed while it is expanded, so a recursive use finds it missing.
            if (body := self._bodies.pop(name, None)) is None:
                raise ValueError("A rule is recursive or unknown.")
            self._patterns[name] = self._group(iter([*body, "\n"]), "\n", depth)
        return self._patterns[name]

    def _define(self, line: list[str]) -> None:
        match line:
            case []:
                pass
            case ["%", "import", "common", ".", name] if name in _COMMON:
                self._patterns[name] = _COMMON[name]
            case [name, ":", *body] | ["?" | "!", name, ":", *body]:
                self._bodies[name] = body
            case _:
                raise ValueError("A line is no plain rule.")

    def _group(self, tokens: Iterator[str], end: str, depth: int) -> str:
        written = ""
        for token in tokens:
            if token == end:
                return f"(?:{written})"
            repeats = token in ("?", "*", "+") or (token[0], token[-1]) == ("{", "}")
            written += token if repeats or token == "|" else self._atom(token, tokens, depth + 1)
            if len(written) > _MAX_CHARACTERS:
                break
        raise ValueError("A group is too long, or is not closed.")

    def _atom(self, token: str, rest: Iterator[str], depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise ValueError("The rules nest too deep.")
        if token in _CLOSING:
            return self._group(rest, _CLOSING[token], depth) + "?" * (token == "[")
        if token[0] == '"':
            text = json.loads(token.removesuffix("i")).translate(_ESCAPES)
            return f"(?{'i' * token.endswith('i')}:{text})"
        if token[0] == "/" and len(token) > 1:
            body, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{body})"
        pattern = self.pattern(token, depth)
        return f"(?:{pattern})" if token in _COMMON else pattern
