"""Brings a message, as clients and agent frameworks keep it, into OpenAI's current shape.

HTTP and the Python API both start here, and then check the types of what is left.
"""

import contextlib
import difflib
import json
from collections.abc import Mapping
from typing import Any

KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_KEYS = ("audio", "image", "images", "image_url", "video", "files", "attachments")
# Other APIs go on from an assistant's message that has one of these.
_PREFILL_KEYS = ("prefix", "partial")
# Where other APIs and data sets keep the content.
_CONTENT_KEYS = ("parts", "text", "message", "value", "output", "prompt", "input", "query")
_PART_TYPES = ("text", "input_text", "output_text", "image_url", "input_image", "input_audio")
_PART_KEYS = frozenset(
    {"type", "text", "image_url", "input_audio", "detail", "id", "annotations", "cache_control"}
)
_READ_KEYS = frozenset({*KEYS, *_REASONING_KEYS, "function_call", "refusal"})
_TYPO_SIMILARITY = 0.85
_MAX_KEYS_COMPARED = 32


class MessageKeyError(ValueError):
    """Ignoring this key would lose what the message says."""

    def __init__(self, key: str, advice: str) -> None:
        super().__init__(advice)
        self.key = key


def standard_message(given: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries of `KEYS` that are not null, and any others as `extra_json`."""
    extra = {str(k): v for k, v in given.items() if k not in _READ_KEYS and v not in (None, [])}
    _refuse_lost_meaning(given, extra)
    message = {key: given.get(key) for key in KEYS}
    content, thoughts = _standard_content(given)
    message["content"] = content
    if message["reasoning_content"] is None:
        spelled = (given.get(key) for key in _REASONING_KEYS)
        message["reasoning_content"] = next((r for r in spelled if isinstance(r, str)), thoughts)
    if message["role"] == "function":
        message["role"] = "tool"
    if not message["tool_calls"] and given.get("function_call"):
        message["tool_calls"] = [{"function": given["function_call"]}]
    if isinstance(message["tool_calls"], list | tuple):
        message["tool_calls"] = list(map(_standard_call, message["tool_calls"]))
    if extra:
        # A Python caller's own objects mean nothing to a template.
        with contextlib.suppress(ValueError, RecursionError):
            message["extra_json"] = json.dumps(extra, default=lambda _: None, skipkeys=True)
    return {key: value for key, value in message.items() if value is not None}


def _refuse_lost_meaning(given: Mapping[Any, Any], extra: Mapping[str, Any]) -> None:
    for key in _MEDIA_KEYS + (() if given.get("content") else _CONTENT_KEYS):
        if key in extra:
            raise MessageKeyError(key, "Send text and images in 'content'.")
    for key in _PREFILL_KEYS:
        if extra.get(key) is True:
            raise MessageKeyError(key, "Use a completion to go on from an unfinished answer.")
    absent = [key for key in KEYS if key not in given]
    if given.get("content") is None and given.get("role") == "user":
        absent.append("content")
    for key in list(extra)[:_MAX_KEYS_COMPARED]:
        if meant := difflib.get_close_matches(key[:32].lower(), absent, 1, _TYPO_SIMILARITY):
            raise MessageKeyError(key, f"Did you mean {meant[0]!r}?")


def _standard_content(given: Mapping[Any, Any]) -> tuple[Any, str | None]:
    """The content, and the reasoning that was among its parts."""
    content = given.get("content")
    if content is None:
        return given.get("refusal"), None
    if given.get("role") in ("tool", "function") and _is_data(content):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            return json.dumps(content, ensure_ascii=False), None
    if not isinstance(content, list | tuple):
        return content, None
    parts: list[Any] = []
    thoughts = []
    for part in content:
        match part:
            case (
                str(text)
                | {"type": "input_text" | "output_text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
            ):
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": url}:
                parts.append({"type": "image_url", "image_url": url})
            case (
                {"type": "thinking", "thinking": str(text)}
                | {"type": "reasoning", "text": str(text)}
                | {"type": "reasoning", "reasoning": str(text)}
            ):
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use" | "tool_call"} if given.get("tool_calls"):
                pass  # LangChain repeats the calls among the parts.
            case _:
                parts.append(part)
    return parts, "\n\n".join(thoughts) or None


def _is_data(result: object) -> bool:
    """Whether a tool's result is its return value, not yet written as text or parts."""
    if isinstance(result, list | tuple):
        records = [item for item in result if not isinstance(item, str)]
        return not (records and all(map(_is_part, records)))
    return not isinstance(result, str)


def _is_part(item: object) -> bool:
    if not isinstance(item, Mapping):
        return False
    if item.get("type") == "image":
        # Another API's picture, which must not become text. The caller is told how to send it.
        return bool(item.keys() & {"image", "source", "data", "base64"})
    return item.get("type") in _PART_TYPES and item.keys() <= _PART_KEYS


def _standard_call(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    function = call.get("function")
    if isinstance(function, Mapping):
        # Beside no arguments, another key is likely to hold them.
        known = "arguments" in function
        function = {k: v for k, v in function.items() if k in ("name", "arguments") or not known}
    return {"id": call.get("id"), "type": call.get("type") or None, "function": function}
