"""Writes tools and reshaped messages as the dictionaries that a template reads."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from instep_router.prompts.chat.capabilities import TemplateCapabilities
from instep_router.prompts.chat.history import IndexedMessage
from instep_router.prompts.chat.json_data import read_arguments, read_json
from instep_router.prompts.chat.probe import Fields, with_reasoning
from instep_router.types.messages import Message, Tool, ToolCall, template_tool

_OWN_KEYS = frozenset({"role", "content", "name", "tool_calls", "tool_call_id"})
_DEFAULTS: Fields = {"description": "", "additionalProperties": {}}


class TemplateMessage(NamedTuple):
    fields: Fields
    last: int | None
    """The index of the last of the request's messages that it holds."""


def write_turns(
    entries: Sequence[IndexedMessage], capabilities: TemplateCapabilities, names: Collection[str]
) -> list[TemplateMessage]:
    """`names` are the keys that the template could read."""
    turns: list[TemplateMessage] = []
    for message, last in (piece for entry in entries for piece in _apart(entry, capabilities)):
        fields = _fields(
            message, capabilities, names, "messages" + ("" if last is None else f"[{last}]")
        )
        before = turns[-1].fields if turns and capabilities.results == "field" else {}
        # Gemma 4's first template holds calls, results and the answer in one message.
        if "tool_calls" in before and message.role == "tool":
            response = {"name": message.name, "response": read_json(message.text)}
            before.setdefault("tool_responses", []).append(response)
        elif "tool_responses" in before and not before["content"] and _is_answer(message):
            before["content"] = fields["content"]
        else:
            turns.append(TemplateMessage(fields, last))
    return turns


def _apart(entry: IndexedMessage, capabilities: TemplateCapabilities) -> list[IndexedMessage]:
    """Moves the text beside calls to where the template can show it."""
    message, last = entry
    if not (message.tool_calls and message.text):
        return [entry]
    if not capabilities.text_beside_calls:
        calls = Message("assistant", None, tool_calls=message.tool_calls)
        return [IndexedMessage(replace(message, tool_calls=())), IndexedMessage(calls, last)]
    if message.reasoning_content and not capabilities.reasoning_beside_text:
        reasoning = f"{message.reasoning_content}\n\n{message.text}"
        return [IndexedMessage(replace(message, content=None, reasoning_content=reasoning), last)]
    return [entry]


def write_tools(tools: Sequence[Tool], capabilities: TemplateCapabilities) -> list[Fields] | None:
    written = list(map(template_tool, tools if capabilities.shows_tools else ()))
    if capabilities.needs_full_schemas:
        written = list(map(_with_full_schemas, written))
    return (
        written if capabilities.null_types else _without_null_types(written)
    ) or capabilities.no_tools


def _with_full_schemas(tool: Fields) -> Fields:
    function = tool["function"]
    listed = function["parameters"].get("properties")
    if not isinstance(listed, Mapping):
        return tool
    described = {
        key: _DEFAULTS | dict(schema) if isinstance(schema, Mapping) else schema
        for key, schema in listed.items()
    }
    parameters = {**function["parameters"], "properties": described}
    return tool | {"function": function | {"parameters": parameters}}


def _without_null_types(schema: Any) -> Any:
    """Hermes's template recurses for ever on the type `null`, so say it as OpenAPI does."""
    if isinstance(schema, list | tuple):
        return list(map(_without_null_types, schema))
    if not isinstance(schema, Mapping):
        return schema
    copy = {key: _without_null_types(value) for key, value in schema.items()}
    types = copy["type"] if isinstance(copy.get("type"), list) else [copy.get("type")]
    if "null" not in types:
        return copy
    del copy["type"]
    if others := [name for name in types if name != "null"]:
        return {"type": others if others[1:] else others[0], **copy, "nullable": True}
    return copy | {"const": None}


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls


def _fields(
    message: Message, capabilities: TemplateCapabilities, names: Collection[str], field: str
) -> Fields:
    fields: Fields = {"role": message.role, "content": message.text}
    listed = isinstance(message.content, tuple) and message.content and message.role != "tool"
    if (
        capabilities.needs_parts
        or message.images
        or (listed and message.role in capabilities.roles_with_parts)
    ):
        fields["content"] = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in message.parts or ("",)
        ]
    labels = {"name": message.name, "tool_call_id": message.tool_call_id}
    fields |= {key: value for key, value in labels.items() if value is not None}
    if message.tool_calls and capabilities.null_beside_calls and not message.text:
        fields["content"] = None
    if message.reasoning_content is not None and message.role == "assistant":
        fields = with_reasoning(fields, capabilities.reasoning_key, message.reasoning_content)
    if message.tool_calls:
        fields["tool_calls"] = [
            _call(call, capabilities, f"{field}.tool_calls") for call in message.tool_calls
        ]
    if message.extra_json:
        extra = read_arguments(message.extra_json, field)
        fields = {k: v for k, v in extra.items() if k in names and k not in _OWN_KEYS} | fields
    return fields


def _call(call: ToolCall, capabilities: TemplateCapabilities, field: str) -> Fields:
    as_text = capabilities.arguments == "text"
    arguments = call.arguments if as_text else read_arguments(call.arguments, field)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
