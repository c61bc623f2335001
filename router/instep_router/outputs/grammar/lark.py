"""Collects the rules of one grammar in Lark, and the JSON schemas that it embeds."""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import regex_to_lark

from instep_core.errors import RequestTooLargeError
from instep_router.outputs.grammar.structures import Grammar, literal
from instep_router.outputs.patterns import ANY_TEXT

ANY = f"/{ANY_TEXT}/"
NOTHING = '""'
_MAX_EMBEDDED = 1024 * 1024


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(*markers: str) -> str:
    """A terminal for any text that holds none of `markers`, nor the first tag of one.

    It uses no negation: beside a bound on the length, that exhausts the lexer.
    """
    rests: dict[str, list[str]] = {}
    for marker in markers:
        opener = "<" if "<" in marker else marker[0]
        rests.setdefault(opener, []).append(marker.split(opener)[1].partition("\n")[0])
    terms = []
    for opener, texts in rests.items():
        sign = re.escape(opener)
        later = f"(?:{sign}{_not_starting_with(texts, sign)})*" if all(texts) else ""
        terms.append(regex(f"[^{sign}]*{later}"))
    return f"({' & '.join(terms)})" if terms[1:] else terms[0]


def _not_starting_with(texts: list[str], opener: str) -> str:
    firsts = sorted({text[0] for text in texts})
    options = [f"[^{opener}{re.escape(''.join(firsts))}][^{opener}]*"]
    for first in firsts:
        rests = [text[1:] for text in texts if text[0] == first]
        if all(rests):
            options.append(re.escape(first) + _not_starting_with(rests, opener))
    return f"(?:{'|'.join(options)})?"


class Rules:
    """A Lark grammar under construction.

    Each method returns an expression, and adds the rules that it needs.
    """

    def __init__(self, special_markers: Mapping[str, int]) -> None:
        self.special = special_markers
        self._lines: list[str] = []
        self._names = 0
        self._known: dict[str, str] = {}
        self._embedded: list[Grammar] = []
        self._embedded_size = 0

    def grammars(self, start: str) -> list[Grammar]:
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._embedded]

    def new_name(self) -> str:
        self._names += 1
        return f"rule{self._names}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        name = self.new_name()
        self.define(name + options, body)
        return name

    def terminal(self, body: str) -> str:
        if body not in self._known:
            self._known[body] = self.new_name().upper()
            self.define(self._known[body], body)
        return self._known[body]

    def embed(self, grammar: Grammar) -> str:
        text = json.dumps(grammar, ensure_ascii=False)
        if text not in self._known:
            self._embedded_size += len(text)
            if self._embedded_size > _MAX_EMBEDDED:
                raise RequestTooLargeError(
                    f"The tools' schemas come to more than {_MAX_EMBEDDED} characters once each "
                    "parameter has its own copy of the definitions. Use fewer or smaller ones.",
                    "tools",
                )
            name = f"part{len(self._embedded)}"
            self._embedded.append(grammar | {"name": name})
            self._known[text] = f"@{name}"
        return self._known[text]

    def split_at_special(self, text: str) -> tuple[str, str, str]:
        """Like `partition`, at the first special token that it spells."""
        found = [(text.find(one), -len(one), one) for one in self.special if one in text]
        return text.partition(min(found)[2]) if found else (text, "", "")

    def marker(self, text: str) -> str:
        """The text, with the special tokens that it spells as tokens.

        Leading white space stands apart: the lexer would not go back from a text that ran
        through it into another marker.
        """
        before, special, after = self.split_at_special(text)
        body = before.lstrip()
        pieces = [literal(piece) for piece in (*before.removesuffix(body), body) if piece]
        if special:
            pieces += [f"<[{self.special[special]}]>", self.marker(after)]
        return " ".join(pieces)

    def optional(self, text: str) -> str:
        return f"({self.marker(text)})?" if text else ""

    def text_then(self, text: str, end: str) -> str:
        """`text` is a terminal's expression that cannot hold `end`."""
        before, special, after = self.split_at_special(end)
        # One terminal, since the lexer would not go back from a text that ran into its end.
        spelled = self.terminal(f"{text} {literal(before)}" if before else text)
        return f"{spelled} {self.marker(special + after)}"
