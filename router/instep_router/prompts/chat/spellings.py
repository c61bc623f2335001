"""Tells the special tokens that a template wrote from spellings that came out of messages.

Before rendering, each character in a message that could open a special token is swapped for a
mark of digits, which survives trimming, joining and JSON. Whatever special tokens are left in
the output are the template's own, however it cut and joined the messages.
"""

import hashlib
import re
from collections.abc import Collection, Iterable

from instep_core.tokenization.tokenizer import TextSpan

_NEVER = "(?!)"


def fresh_mark(texts: Iterable[str]) -> str:
    """Digits that `texts` will not contain, and the same ones on every run."""
    digest = hashlib.sha256("".join(texts).encode(errors="surrogatepass")).digest()
    return f"{int.from_bytes(digest) % 10**15:015}"


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or _NEVER


class SpecialSpellings:
    def __init__(self, spellings: Collection[str], template_strings: Iterable[str]) -> None:
        self._spelling = re.compile(_any_of(spellings))
        self._all = "\0".join(spellings)
        self._longest = max(map(len, spellings), default=0)
        self._endings = {text[cut:] for text in spellings for cut in range(1, len(text))}

        openers = sorted({text.lstrip()[0] for text in spellings if text.strip()})
        # Code 0 stands for no character: it only keeps two texts apart.
        self._characters = ["", *openers]
        self._codes = {character: f"{code:03}" for code, character in enumerate(self._characters)}
        # Templates look for tags such as "</think>" in messages, so those must stay readable.
        opener = _any_of(openers)
        tags = {
            tag
            for text in template_strings
            for tag in re.findall(rf"(?:{opener})(?:(?!{opener})\S)*", text)
            if not self._spelling.match(tag) and not any(s.startswith(tag) for s in spellings)
        }
        self._opener = re.compile(rf"(?={opener})(?!{_any_of(tags)}).", re.DOTALL)

    def find(self, text: str) -> list[str]:
        return self._spelling.findall(text)

    def mask(self, text: str, mark: str) -> str:
        masked = self._opener.sub(lambda found: mark + self._codes[found[0]], text)
        body = text.strip()
        if body and self._may_continue_a_spelling(body):
            indent = len(text) - len(text.lstrip())
            return masked[:indent] + mark + self._codes[""] + masked[indent:]
        return masked

    def unmask(self, rendered: str, mark: str) -> tuple[str, list[TextSpan]]:
        """The real text, and where in it the template's own special tokens are."""
        coded = re.compile(rf"{mark}({'|'.join(self._codes.values())})")

        def restore(text: str) -> str:
            return coded.sub(lambda found: self._characters[int(found[1])], text)

        pieces, spans = [], []
        done = length = 0
        for special in self._spelling.finditer(rendered):
            before = restore(rendered[done : special.start()])
            pieces += [before, special[0]]
            start = length + len(before)
            done, length = special.end(), start + len(special[0])
            spans.append((start, length))
        return "".join([*pieces, restore(rendered[done:])]), spans

    def _may_continue_a_spelling(self, body: str) -> bool:
        """The template may write the opening itself, as in `'<|' + name + '|>'`."""
        return body in self._all or any(
            body[:length] in self._endings for length in range(1, self._longest)
        )
