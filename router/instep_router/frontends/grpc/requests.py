"""Converts proto requests to the router's `Request`. The router checks the values."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message as Protobuf

from instep_core.errors import InvalidRequestError
from instep_core.sampling import SAMPLING_OPTIONS
from instep_proto.v1 import generation_pb2
from instep_proto.v1 import inference_pb2 as pb
from instep_router.access.request_context import current_request
from instep_router.config import MAX_BAD_WORDS, MAX_CHOICES, MAX_JSON_CONTAINERS, MAX_MESSAGES
from instep_router.frontends.grpc.output_spec import (
    AnyChat,
    read_structure,
    read_template_kwargs,
    read_tool_use,
)
from instep_router.limits.validation import check_count
from instep_router.prompts.chat.controls import opens_turn
from instep_router.types.messages import ImagePart, Message, Part, ToolCall
from instep_router.types.request import Chat, Prompt, Request, RequestOptions, Resume


def chat_request(request: pb.ChatRequest | pb.StreamChatRequest) -> Request:
    return _request(_chat(request), request)


def generate_request(request: pb.GenerateRequest | pb.StreamGenerateRequest) -> Request:
    _require_prompt_or("prompt_token_ids", request)
    return _request(tuple(request.prompt_token_ids) or request.prompt, request)


def _request(prompt: Prompt, request: Any) -> Request:
    options, resume = read_options(request.options), read_resume(request)
    return Request(prompts=(prompt,), options=options, model=request.model, resume=resume)


def read_resume(request: Any) -> Resume | None:
    if not hasattr(request, "resume") or not request.HasField("resume"):
        return None
    resume = request.resume
    check_count("resume.choices", len(resume.choices), MAX_CHOICES)
    return Resume(
        fingerprint=resume.system_fingerprint,
        prompt_digest=resume.prompt_digest,
        choices=tuple((choice.index, tuple(choice.token_ids)) for choice in resume.choices),
    )


def tokenize_prompt(request: pb.TokenizeRequest) -> str | Chat:
    _require_prompt_or("messages", request)
    return _chat(request) if request.messages else request.prompt


def true_unless_set(request: Protobuf, field: str) -> bool:
    return optional_field(request, field) is not False


def _require_prompt_or(other: str, request: Protobuf) -> None:
    has_prompt = request.HasField("prompt")
    if has_prompt == bool(getattr(request, other)):
        found = "Both are set" if has_prompt else "Neither is set"
        raise InvalidRequestError(f"Expected one of prompt and {other}. {found}.", "prompt")


def _chat(request: AnyChat) -> Chat:
    return Chat(
        read_messages(request.messages),
        opens_turn(
            optional_field(request, "add_generation_prompt"), request.continue_final_message
        ),
        read_tool_use(request),
        read_template_kwargs(request),
        request.continue_final_message,
        optional_field(request, "reasoning_effort"),
    )


def read_messages(messages: Sequence[generation_pb2.Message]) -> tuple[Message, ...]:
    # An empty entry takes two bytes, so copying them all first could stall every stream.
    check_count("messages", len(messages), MAX_MESSAGES, "entries")
    pieces = sum(len(message.parts) + len(message.tool_calls) for message in messages)
    check_count("messages", pieces, MAX_JSON_CONTAINERS, "parts and tool calls")
    return tuple(_message(message, f"messages[{at}]") for at, message in enumerate(messages))


def _message(message: generation_pb2.Message, field: str) -> Message:
    if message.content and message.parts:
        raise InvalidRequestError(f"{field} has both content and parts; expected one.", field)
    parts = tuple(_part(part, f"{field}.parts[{at}]") for at, part in enumerate(message.parts))
    return Message(
        message.role,
        parts or message.content,
        optional_field(message, "name"),
        tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls),
        optional_field(message, "tool_call_id"),
        optional_field(message, "reasoning_content"),
        extra_json=message.extra_json,
    )


def _part(part: generation_pb2.ContentPart, field: str) -> Part:
    kind = part.WhichOneof("kind")
    if kind is None:
        raise InvalidRequestError(f"{field} is empty; expected text, image or image_url.", field)
    if kind == "text":
        return part.text
    return ImagePart(getattr(part, kind), "parts" if current_request().proto_names else "content")


def read_options(options: generation_pb2.Options) -> RequestOptions:
    """The two types name their fields alike, and only the fields that were set are listed."""
    given: dict[str, Any] = {field.name: value for field, value in options.ListFields()}
    check_count("bad_words", len(options.bad_words), MAX_BAD_WORDS, "words")
    given |= {
        name: tuple(getattr(options, name)) for name in ("stop", "stop_token_ids", "bad_words")
    }
    given["sampling"] = {name: given.pop(name) for name in SAMPLING_OPTIONS if name in given}
    if "structure" in given:
        given["structure"] = read_structure(options.structure)
    return RequestOptions(**given)


def optional_field(message: Protobuf, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None
