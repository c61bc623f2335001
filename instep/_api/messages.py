"""Turns OpenAI-style messages and tools into the protocol's."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from instep._api.arguments import build, entries, json_text, record, wrong
from instep_core.errors import InvalidRequestError, RequestTooLargeError
from instep_proto.v1 import generation_pb2 as pb
from instep_router.prompts.chat.client_messages import MessageKeyError, standard_message

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Image: TypeAlias = bytes | os.PathLike[str] | str
"""A string is a URL, never a path, so that messages from strangers cannot name local files."""

_MAX_IMAGE_BYTES = 32 * 2**20
_TEXT_KEYS = ("role", "name", "tool_call_id", "reasoning_content", "extra_json")
_TOOL_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}
_EXPECTED_IMAGE = "a file's bytes, a pathlib.Path or a data URL"


def read_messages(messages: Messages) -> list[pb.Message]:
    if isinstance(messages, str):
        raise wrong("messages", messages, 'a list such as [{"role": "user", "content": "Hi"}]')
    return [_message(*entry) for entry in entries("messages", messages)]


def read_tools(tools: object) -> list[pb.Tool]:
    return [_tool(*entry) for entry in entries("tools", tools)]


def read_tool_choice(choice: object) -> pb.ToolChoice:
    match choice:
        case str() if choice in _TOOL_MODES:
            return pb.ToolChoice(mode=_TOOL_MODES[choice])
        case {"type": "function", "function": {"name": name}} if name is not None:
            return build(pb.ToolChoice, "tool_choice.function.", name=name)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": tools},
        }:
            listed = entries("tool_choice.allowed_tools.tools", tools)
            allowed = pb.Texts(values=[_tool(*entry).name for entry in listed])
            return pb.ToolChoice(mode=_TOOL_MODES[mode], allowed=allowed)
    named = '{"type": "function", "function": {"name": ...}}'
    raise wrong("tool_choice", choice, f"'auto', 'none', 'required', {named} or allowed_tools")


def read_image(field: str, image: object) -> bytes:
    match image:
        case bytes() | bytearray() | memoryview():
            return bytes(image)
        case os.PathLike():
            return _read_file(field, Path(image))
        case str() if image.startswith("data:") and ";base64," in image:
            try:
                return base64.b64decode(image.partition(",")[2])
            except ValueError:
                raise wrong(field, image, "a data URL with valid base64") from None
    raise wrong(field, image, _EXPECTED_IMAGE)


def _read_file(field: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_IMAGE_BYTES + 1)
    except OSError as error:
        problem = f"is {str(path)!r}, which cannot be read: {error.strerror}."
        raise InvalidRequestError(f"{field} {problem}", field) from None
    if len(data) > _MAX_IMAGE_BYTES:
        problem = f"is {str(path)!r}, which is past the limit of {_MAX_IMAGE_BYTES} bytes."
        raise RequestTooLargeError(f"{field} {problem} Send a smaller image.", field)
    return data


def _message(field: str, message: object) -> pb.Message:
    if not isinstance(message, Mapping):
        raise wrong(field, message, "a dict")
    try:
        given = standard_message(message)
    except MessageKeyError as error:
        problem = f"has the key {error.key!r:.80}, which is not supported."
        raise InvalidRequestError(f"{field} {problem} {error}", field) from None
    fields = {key: given[key] for key in _TEXT_KEYS if key in given}
    content = given.get("content", "")
    if isinstance(content, list | tuple):
        fields["parts"] = [_part(*entry) for entry in entries(f"{field}.content", content)]
    elif isinstance(content, str):
        fields["content"] = content
    else:
        raise wrong(f"{field}.content", content, "a string or a list of parts")
    calls = entries(f"{field}.tool_calls", given.get("tool_calls", ()))
    return build(pb.Message, f"{field}.", tool_calls=[_call(*entry) for entry in calls], **fields)


def _part(field: str, part: object) -> pb.ContentPart:
    match part:
        case {"type": "text", "text": str(text)}:
            return build(pb.ContentPart, f"{field}.", text=text)
        case {"type": "image", "image": image} | {
            "type": "image_url",
            "image_url": {"url": image} | image,
        }:
            if isinstance(image, str) and image.lower().startswith(("data:", "http:", "https:")):
                return build(pb.ContentPart, f"{field}.", image_url=image)
            return pb.ContentPart(image=read_image(field, image))
    raise wrong(field, part, '{"type": "text", "text": ...} or {"type": "image", "image": ...}')


def _call(field: str, call: object) -> pb.ToolCall:
    given = record(field, call, ("id", "type", "function"))
    function = record(f"{field}.function", given.get("function"), ("name", "arguments"))
    arguments = json_text(f"{field}.function.arguments", function.get("arguments", "{}"))
    return build(
        pb.ToolCall, f"{field}.", id=given.get("id"), name=function.get("name"), arguments=arguments
    )


def _tool(field: str, tool: object) -> pb.Tool:
    given = record(field, tool, ("type", "function", "cache_control"))
    if given.get("type", "function") != "function":
        raise wrong(f"{field}.type", given["type"], "'function'")
    field += ".function"
    function = record(field, given.get("function"), ("name", "description", "parameters", "strict"))
    if "parameters" in function:
        function["parameters"] = json_text(f"{field}.parameters", function["parameters"])
    return build(pb.Tool, f"{field}.", **function)
