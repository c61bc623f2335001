"""Works out what a template writes around its calls, by comparing two calls in one reply.

What stands before both calls is a call's start, and what stands after both is its end. The rest
opens, separates or closes them.
"""

import json
import re
from dataclasses import replace

from instep_router.prompts.chat.formats.arguments import ARGUMENTS, derive_notation
from instep_router.prompts.chat.formats.atoms import TAG, atoms, common_end, common_start, padded
from instep_router.prompts.chat.formats.description import (
    INDEX,
    NAME,
    CallFormat,
    CallKeys,
    ContentFormat,
    ReasoningFormat,
    split_slots,
)
from instep_router.prompts.chat.formats.reasoning import reply_start, turn_ending
from instep_router.prompts.chat.formats.samples import Samples

_JSON_START = re.compile(r"\s*[\[{]\s*[{\"]|\s*\[\s*\Z")


def derive_calls(
    samples: Samples, reasoning: ReasoningFormat | None, content: ContentFormat
) -> CallFormat | None:
    """None if the calls follow no pattern that can be described."""
    if (notation := derive_notation(samples)) is None:
        return None
    pieces = samples.calls(ARGUMENTS, 2).split(notation.written)
    if len(pieces) != 3:
        pieces = samples.calls(ARGUMENTS).split(notation.written)
        if len(pieces) != 2:
            return None
    first, *middle, last = pieces
    before, first = _split_preamble(reply_start(samples, reasoning, first), content)
    last = samples.generated(last.removesuffix(common_end(last, turn_ending(samples))))
    for closing in content.closings:
        last = last.partition(closing)[0]
    first, between, last = map(_with_index_slots, (first, "".join(middle), last))

    start, end, separator = first, last, None
    if middle:
        start = common_end(first, between)
        end = common_start(between.removesuffix(start), last)
        separator = between.removesuffix(start).removeprefix(end)
    if NAME not in start + end:
        return None
    form = CallFormat(
        syntax=notation.syntax,
        open=first.removesuffix(start),
        start=start,
        end=end,
        close=last.removeprefix(end),
        separator=separator,
        before=before,
        tags=notation.tags,
        free_spacing=notation.syntax == "json" and notation.written != json.dumps(ARGUMENTS),
    )
    form = _with_shared_markers(form) if form.open.strip() else _with_own_markers(form, content)
    form = replace(form, keys=_keys(form))
    recognisable = (form.open or form.head) and (form.keys or NAME in form.start)
    return form if recognisable else None


def _split_preamble(text: str, content: ContentFormat) -> tuple[str, str]:
    """The white space and the markers of empty content, and what follows them."""
    rest = text.lstrip()
    for marker in (content.open, *content.closings):
        rest = rest.removeprefix(marker).lstrip()
    return text.removesuffix(rest), rest


def _with_index_slots(text: str) -> str:
    return "".join(INDEX if atom.isdigit() else atom for atom in atoms(text))


def _with_shared_markers(form: CallFormat) -> CallFormat:
    listing = re.search(r"\s*\[?\s*\Z", form.open)
    assert listing is not None
    trail = re.match(r"\s*\]\s*" if "[" in listing[0] else r"\s*", form.close)
    _, close, after = padded(form.close[trail.end() if trail else 0 :])
    return replace(
        form,
        shared=True,
        open=form.open[: listing.start()],
        lead=listing[0],
        trail=trail[0] if trail else "",
        close=close,
        after=after,
    )


def _with_own_markers(form: CallFormat, content: ContentFormat) -> CallFormat:
    """Takes the markers out of a call's start and end."""
    body = form.end.rstrip()
    close = "".join(TAG.findall("".join(atoms(body)[-1:])))
    space = form.end.removeprefix(body)
    form = replace(
        form,
        end=body.removesuffix(close),
        close=close,
        after=space + form.close[: len(form.close) - len(form.close.lstrip())],
        separator=None if form.separator is None else space + form.separator,
    )
    fixed = split_slots(form.start)[0]
    if json_start := _JSON_START.search(fixed):
        fixed = fixed[: json_start.start()]
    tags = list(TAG.finditer(fixed))
    if not tags and content.open and form.separator and form.separator.strip():
        # Text and calls are both messages to someone, and the prompt has begun the first.
        gap, opening, space = padded(form.separator)
        return replace(form, open=opening, start=space + form.start, separator=gap, implied=True)
    opening = fixed[: tags[-1].end()] if tags else fixed.rstrip()
    return replace(form, open=opening, start=form.start.removeprefix(opening))


def _keys(form: CallFormat) -> CallKeys | None:
    """None unless a call is a JSON object with the name as one of its values."""
    text = f"{form.start}{{}}{form.end}".replace(INDEX, "0")
    try:
        call = json.loads(text) if form.syntax == "json" else None
    except ValueError:
        return None
    if not isinstance(call, dict):
        return None
    names = [key for key, value in call.items() if value == NAME]
    arguments = [key for key, value in call.items() if value == {}]
    if not (names and arguments):
        return None
    others = tuple(key for key in call if key not in (names[0], arguments[0]))
    return CallKeys(names[0], arguments[0], others)
