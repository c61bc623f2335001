"""Reads the headers of gpt-oss's messages, which say what each one holds."""

import re
from dataclasses import dataclass

from instep_router.outputs.parsing.reader import Reading, TextReader
from instep_router.prompts.chat.formats.description import NAME_CHARACTERS
from instep_router.prompts.chat.formats.known import Harmony

BODY_ENDS = (Harmony.END, *Harmony.STOPS, Harmony.START, Harmony.CHANNEL)
"""What ends a message's body. START and CHANNEL do so where the model has left out an end."""

_CHANNEL = re.compile(rf"{re.escape(Harmony.CHANNEL)}\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(rf"{re.escape(Harmony.RECIPIENT)}({NAME_CHARACTERS}+)")


@dataclass(frozen=True, slots=True)
class Header:
    channel: str
    tool: str = ""


def read_header(reader: TextReader) -> Reading[Header | None]:
    """Through the marker that starts the body. None, with nothing read, if no header comes next."""
    start = reader.mark()
    yield from reader.space()
    if not (yield from reader.ahead(Harmony.START, Harmony.CHANNEL, Harmony.RECIPIENT)):
        reader.rewind(start)
        return None
    pieces: list[str] = []
    yield from reader.copy_until((Harmony.MESSAGE,), pieces.append)
    text = "".join(pieces)
    # The recipient stands before the channel in the template, and after it in most replies.
    channel, recipient = _CHANNEL.search(text), _RECIPIENT.search(text)
    whole = recipient and not reader.starved
    return Header(channel[1] if channel else "final", recipient[1] if recipient and whole else "")
