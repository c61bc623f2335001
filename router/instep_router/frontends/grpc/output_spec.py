"""Reads a request's tools, chat template variables and structured output."""

import json
from dataclasses import replace
from typing import Any, Literal

from instep_core.errors import InvalidRequestError, quote
from instep_proto.v1 import generation_pb2
from instep_proto.v1 import inference_pb2 as pb
from instep_router.access.request_context import current_request
from instep_router.config import MAX_JSON_CONTAINERS
from instep_router.limits.validation import check_count
from instep_router.types.messages import Tool
from instep_router.types.output_spec import MAX_TOOLS, Structure, ToolUse

AnyChat = pb.ChatRequest | pb.StreamChatRequest | pb.TokenizeRequest

_MAX_JSON_CHARACTERS = 1024 * 1024
_MODES: dict[int, Literal["none", "auto", "required"]] = {
    generation_pb2.TOOL_MODE_UNSPECIFIED: "auto",
    generation_pb2.TOOL_MODE_AUTO: "auto",
    generation_pb2.TOOL_MODE_NONE: "none",
    generation_pb2.TOOL_MODE_REQUIRED: "required",
}


def read_tool_use(request: AnyChat) -> ToolUse:
    check_count("tools", len(request.tools), MAX_TOOLS)
    size = sum(len(tool.parameters) for tool in request.tools)
    check_count("tools", size, _MAX_JSON_CHARACTERS, "characters of JSON")
    tools = tuple(_tool(tool, index) for index, tool in enumerate(request.tools))
    choice = request.tool_choice
    mode, name = _MODES.get(choice.mode), choice.name if choice.HasField("name") else None
    if mode is None or (mode == "none" and name is not None):
        raise InvalidRequestError(
            f"tool_choice.mode is {choice.mode}; expected TOOL_MODE_AUTO, TOOL_MODE_REQUIRED or, "
            "without a name, TOOL_MODE_NONE.",
            "tool_choice.mode",
        )
    parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    check_count("tool_choice.allowed", len(choice.allowed.values), MAX_TOOLS)
    allowed = tuple(choice.allowed.values) if choice.HasField("allowed") else None
    return ToolUse(tools, mode, name, parallel, allowed)


def read_template_kwargs(request: AnyChat) -> dict[str, Any]:
    field, text = "chat_template_kwargs", request.chat_template_kwargs
    check_count(field, len(text), _MAX_JSON_CHARACTERS, "characters")
    return _object(field, text)


def read_structure(structure: generation_pb2.Structure) -> Structure | None:
    kind = structure.WhichOneof("kind")
    if kind is None:
        raise InvalidRequestError(
            "structure is empty; expected json_object, json_schema, regex, choice or grammar.",
            "structure",
        )
    field = f"structure.{kind}" if current_request().proto_names else kind
    if kind == "json_object":
        return Structure(kind, None, field) if structure.json_object else None
    if kind == "choice":
        check_count(field, len(structure.choice.values), MAX_JSON_CONTAINERS)
        return Structure(kind, list(structure.choice.values), field)
    return Structure(kind, getattr(structure, kind), field)


def _tool(message: generation_pb2.Tool, index: int) -> Tool:
    wrapped = not current_request().proto_names
    tool = Tool(message.name, message.description, strict=message.strict, wrapped=wrapped)
    return replace(tool, parameters=_object(tool.path(index, "parameters"), message.parameters))


def _object(field: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field} is {quote(text)}; expected a JSON object.", field)
    return value
