"""Reshapes messages, as clients send them, into what one template accepts."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from instep_core.errors import InvalidRequestError
from instep_router.text.habits import Fields, Habits
from instep_router.text.json_data import check_nesting
from instep_router.text.messages import Message, Part, ToolCall

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_LONGEST_TEXT_SHOWN = 40


class Turn(NamedTuple):
    fields: Fields
    last: int
    """The index of the last of the request's messages that it holds."""


def normalize(messages: Sequence[Message], habits: Habits) -> list[Turn]:
    """Every text and image keeps its place in the order."""
    groups = _group([_checked(message, index) for index, message in enumerate(messages)], habits)
    names: dict[str | None, str] = {}
    turns, last = [], -1
    for group in groups:
        last += len(group)
        message = _joined(group)
        names |= {call.id: call.name for call in message.tool_calls}
        if message.role == "tool" and message.name is None:
            message = replace(message, name=names.get(message.tool_call_id))
        turns.append(Turn(_fields(message, habits, f"messages[{last}]"), last))
    return turns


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


def _group(messages: list[Message], habits: Habits) -> list[list[Message]]:
    """Instructions that cannot stand where they are join the user's turn at that place."""
    if habits.system == "anywhere":
        return [[message] for message in messages]
    groups: list[list[Message]] = []
    leading, after_instruction = habits.system == "first", False
    for message in messages:
        instruction = message.role == "system"
        leading = leading and instruction
        placed = replace(message, role="user") if instruction and not leading else message
        if groups and (instruction or after_instruction) and groups[-1][-1].role == placed.role:
            groups[-1].append(placed)
        else:
            groups.append([placed])
        after_instruction = instruction
    return groups


def _joined(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    if not any(message.images for message in group):
        return replace(group[-1], content="\n\n".join(message.text for message in group))
    parts: list[Part] = []
    for message in group:
        parts += [*message.parts, "\n\n"]
    return replace(group[-1], content=tuple(parts[:-1]))


def _fields(message: Message, habits: Habits, field: str) -> Fields:
    fields: Fields = {"role": message.role, "content": message.text}
    listed = isinstance(message.content, tuple) and message.content
    if habits.needs_parts or message.images or (listed and message.role in habits.roles_with_parts):
        fields["content"] = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in message.parts or ("",)
        ]
    for key in ("name", "tool_call_id", "reasoning_content"):
        if (value := getattr(message, key)) is not None:
            fields[key] = value
    if message.tool_calls:
        fields["tool_calls"] = [
            _call(call, habits, f"{field}.tool_calls[{index}].function.arguments")
            for index, call in enumerate(message.tool_calls)
        ]
    return fields


def _call(call: ToolCall, habits: Habits, field: str) -> Fields:
    arguments = call.arguments if habits.arguments == "text" else _object(call.arguments, field)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _object(text: str, field: str) -> dict[str, Any]:
    try:
        value = json.loads(text) if text.strip() else {}
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InvalidRequestError(
            f"{field} is {text[:_LONGEST_TEXT_SHOWN]!r}; expected a whole JSON object, which the "
            "model's chat template needs. Repair the call or leave it out.",
            field,
        )
    check_nesting(field, value)
    return value
