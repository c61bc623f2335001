"""Works out the notation of a call's arguments from sample calls."""

import re
from dataclasses import dataclass, replace

from instep_router.prompts.chat.formats.atoms import atoms, common_end
from instep_router.prompts.chat.formats.description import (
    GEMMA_QUOTE,
    KEY,
    NAME,
    ArgumentTags,
    Syntax,
)
from instep_router.prompts.chat.formats.samples import Samples

_K1, _K2, _V1, _V2 = "Ka1zx", "Kb2zx", "Va1zx", "Vb2zx"
ARGUMENTS = {_K1: _V1, _K2: _V2}
_NUMBER = 7319
_TYPED_VALUES = {
    "integer": _NUMBER,
    "number": 0.5,
    "boolean": True,
    "null": None,
    "array": [_NUMBER],
    "object": {_K2: _NUMBER},
}
_QUOTE = re.escape(GEMMA_QUOTE)
_PATTERNS: dict[Syntax, str] = {
    "json": rf'\{{\s*"{_K1}":\s*"{_V1}",\s*"{_K2}":\s*"{_V2}"\s*\}}',
    "python": rf"""\({_K1}=(["']){_V1}\1, ?{_K2}=\1{_V2}\1\)""",
    "gemma": rf"\{{{_K1}:{_QUOTE}{_V1}{_QUOTE},{_K2}:{_QUOTE}{_V2}{_QUOTE}\}}",
}


@dataclass(frozen=True, slots=True)
class Notation:
    """How a template writes arguments."""

    syntax: Syntax
    written: str
    """`ARGUMENTS`, in this notation."""
    tags: ArgumentTags | None = None


def derive_notation(samples: Samples) -> Notation | None:
    text = samples.calls(ARGUMENTS)
    for syntax, pattern in _PATTERNS.items():
        if found := re.search(pattern, text):
            raw = syntax == "python" and "'a\\b'" in samples.calls({_K1: "a\\b"})
            return Notation("raw_python" if raw else syntax, found[0])
    if (tags := _derive_tags(text)) is None:
        return None
    written = "".join(
        f"{tags.before_key}{key}{tags.after_key}{value}{tags.after_value.replace(KEY, key)}"
        for key, value in ARGUMENTS.items()
    )
    if written not in text:
        return None
    return Notation("tags", written, _with_details(samples, tags, text.replace(written, "")))


def _derive_tags(text: str) -> ArgumentTags | None:
    pattern = rf"{NAME}([^{NAME}]*?){_K1}(.+?){_V1}(.+?){_K2}\2{_V2}"
    if not (found := re.search(pattern, text, re.DOTALL)):
        return None
    after_name, after_key, between = found.groups()
    before_key = common_end(after_name, between)
    after_value = between.removesuffix(before_key).replace(_K1, KEY)
    if not (before_key.strip() and after_key.strip() and "<" in after_value):
        return None
    return ArgumentTags(before_key, after_key, after_value)


def _with_details(samples: Samples, tags: ArgumentTags, without_arguments: str) -> ArgumentTags:
    def after_key(value: object) -> str:
        return samples.calls({_K1: value}).partition(_K1)[2]

    written = {name: after_key(value) for name, value in _TYPED_VALUES.items()}
    last = atoms(tags.after_key)[-1]
    typed = tuple(
        (name, "".join(text.partition(last)[:2]))
        for name, text in written.items()
        if text and not text.startswith(tags.after_key)
    )
    start, middle = re.escape(tags.before_key), re.escape(tags.after_key)
    item = re.match(rf"{middle}{start}(\w+){middle}{_NUMBER}", written["array"])

    awkward = f"<{_V1}&\n"
    opening, found, rest = after_key(awkward).removeprefix(tags.after_key).partition(awkward)
    closing = rest.partition(tags.after_value.replace(KEY, _K1))[0]
    padding = len(samples.calls({})) - len(without_arguments)
    return replace(
        tags,
        typed=typed,
        item=item[1] if item else "",
        quotes=(opening, closing) if found and opening and closing else None,
        empty="\n" * padding,
    )
