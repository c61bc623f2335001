"""The messages of a chat while they are being reshaped, each with its place in the request."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from instep_router.types.messages import Message, Part


class IndexedMessage(NamedTuple):
    message: Message
    last: int | None = None
    """The index of the last of the request's messages that it holds. None if we made it up."""


def joined(entries: Sequence[IndexedMessage]) -> IndexedMessage:
    """One message with the last one's role, that says all they say and makes all their calls."""
    if len(entries) == 1:
        return entries[0]
    messages = [entry.message for entry in entries]
    spoken = [message for message in messages if message.text or message.images]
    content: str | tuple[Part, ...] = "\n\n".join(message.text for message in spoken)
    if any(message.images for message in spoken):
        content = tuple(part for message in spoken for part in ("\n\n", *message.parts))[1:]
    reasoning = [m.reasoning_content for m in messages if m.reasoning_content is not None]
    whole = replace(
        messages[-1],
        content=content,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
        reasoning_content="\n\n".join(reasoning) if reasoning else None,
    )
    return IndexedMessage(whole, max((e.last for e in entries if e.last is not None), default=None))
