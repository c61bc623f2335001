"""Reshapes messages, as clients send them, into what one template accepts."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from instep_core.errors import InvalidRequestError
from instep_router.prompts.chat.capabilities import TemplateCapabilities
from instep_router.prompts.chat.history import IndexedMessage, joined
from instep_router.prompts.chat.tool_rounds import arrange_rounds
from instep_router.types.messages import Message

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_LONGEST_TEXT_SHOWN = 40


def normalize(
    messages: Sequence[Message], capabilities: TemplateCapabilities, instructions: str = ""
) -> list[IndexedMessage]:
    """Images keep their order, and so do texts, except among the results of one reply's calls.

    `instructions` of the server's own join the system message.
    """
    entries = [
        IndexedMessage(_checked(message, index), index) for index, message in enumerate(messages)
    ]
    if instructions:
        given = entries[:1] if entries[0].message.role == "system" else []
        entries[: len(given)] = [joined([*given, IndexedMessage(Message("system", instructions))])]
    entries = _place_instructions(arrange_rounds(entries, capabilities), capabilities)
    if capabilities.alternates:
        entries = _join_repeated_roles(entries, capabilities)
    return list(_with_missing_turns(entries, capabilities))


def _checked(message: Message, index: int) -> Message:
    if message.role not in _ROLES:
        field = f"messages[{index}].role"
        shown = message.role[:_LONGEST_TEXT_SHOWN]
        close = difflib.get_close_matches(shown.lower(), _ROLES, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InvalidRequestError(
            f"{field} is {shown!r}; expected one of {', '.join(_ROLES)}.{hint}", field
        )
    if message.tool_calls and message.role != "assistant":
        field = f"messages[{index}].tool_calls"
        raise InvalidRequestError(
            f"{field} is in a {message.role} message; only the assistant calls tools.", field
        )
    return replace(message, role=_ROLES[message.role])


def _place_instructions(
    entries: list[IndexedMessage], capabilities: TemplateCapabilities
) -> list[IndexedMessage]:
    """Instructions that cannot stand where they are join the user's turn at that place."""
    groups: list[list[IndexedMessage]] = []
    leading, after_instruction = capabilities.system == "first", False
    if capabilities.system_needs_user_last and entries[-1].message.role in ("assistant", "tool"):
        leading = False
    for message, last in entries:
        instruction = message.role == "system"
        if message.images and "system" not in capabilities.roles_with_images:
            leading = False
        elif capabilities.system == "anywhere":
            instruction = False
        leading = leading and instruction
        placed = replace(message, role="user") if instruction and not leading else message
        same_role = groups and groups[-1][-1].message.role == placed.role
        if same_role and (instruction or after_instruction):
            groups[-1].append(IndexedMessage(placed, last))
        else:
            groups.append([IndexedMessage(placed, last)])
        after_instruction = instruction
    return list(map(joined, groups))


def _join_repeated_roles(
    entries: list[IndexedMessage], capabilities: TemplateCapabilities
) -> list[IndexedMessage]:
    groups: list[list[IndexedMessage]] = []
    for entry in entries:
        role = entry.message.role
        before = groups[-1][-1].message if groups else None
        if (
            before
            and before.role == role
            and role in ("user", "assistant")
            and not (before.tool_calls and capabilities.results)
        ):
            groups[-1].append(entry)
        else:
            groups.append([entry])
    return list(map(joined, groups))


def _with_missing_turns(
    entries: list[IndexedMessage], capabilities: TemplateCapabilities
) -> Iterator[IndexedMessage]:
    """Where the template demands a turn that nobody took, that speaker says nothing."""
    roles = [entry.message.role for entry in entries]
    start = next((i for i, role in enumerate(roles) if role != "system"), len(roles))
    user_is_late = capabilities.user_first and roles[start : start + 1] == ["assistant"]
    yield from entries[:start]
    if user_is_late or (capabilities.needs_user and "user" not in roles):
        yield IndexedMessage(Message("user", ""))
    unanswered = False
    for message, last in entries[start:]:
        if message.role == "user" and unanswered and not capabilities.user_after_result:
            yield IndexedMessage(Message("assistant", capabilities.silence))
        if message.role != "system":
            unanswered = message.role == "tool" or bool(message.tool_calls)
        silent = not (message.text or message.images or message.tool_calls)
        if message.role == "assistant" and silent and capabilities.silence:
            yield IndexedMessage(replace(message, content=capabilities.silence), last)
        else:
            yield IndexedMessage(message, last)
