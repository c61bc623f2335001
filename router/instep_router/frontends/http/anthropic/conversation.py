"""Turns Anthropic's system prompt and content blocks into a chat's messages.

Keys of a block that say nothing to a model, such as `cache_control`, are ignored.
"""

import json
from collections.abc import Iterator
from typing import Any

from instep_core.errors import InvalidRequestError, quote
from instep_router.frontends.http.shared.packed_text import unpack_text
from instep_router.types.messages import ImagePart, Message, Part, ToolCall

Placed = list[tuple[str, Part]]
"""Parts, each with its path in the request."""

# Claude Code puts a line that changes with every request before its system prompt.
_BILLING_LINE = "x-anthropic-billing-header:"
# What Anthropic's own servers did in earlier turns, or encrypted.
_SKIPPED = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "container_upload")
_EXPECTED = {
    "text": "a string in text",
    "image": "a source of the type base64, with media_type and data, or of the type url",
    "document": "a source of the type text or content. Send a PDF's text, or its pages as images",
    "search_result": "source, title and content",
    "thinking": "a string in thinking, in an assistant's message",
    "tool_use": "id, name and an object in input, in an assistant's message",
    "tool_result": "a string in tool_use_id, in a user's message",
}


class Conversation:
    """The chat messages that a request's `system` and `messages` stand for."""

    def __init__(self, system: Any, messages: list[Any]) -> None:
        self.messages: list[Message] = []
        self.names: dict[str, str] = {}
        """From the paths that the router's errors name to those of the request."""
        self._add_system(system)
        for index, message in enumerate(messages):
            self._add_message(f"messages[{index}]", message)

    def _add_system(self, system: Any) -> None:
        parts: Placed = []
        for path, part in _parts("system", system or []):
            if isinstance(part, str) and part.startswith(_BILLING_LINE):
                part = part.partition("\n")[2]
            if part:
                parts.append((path, part))
        if parts:
            self._add("system", "system", parts, content_path="system")

    def _add_message(self, path: str, message: Any) -> None:
        if not isinstance(message, dict):
            raise _wrong(path, message, "an object with role and content")
        role, content = message.get("role"), message.get("content")
        if role not in ("user", "assistant", "system"):
            raise _wrong(f"{path}.role", role, "user, assistant or system")
        if message.get("tool_calls"):
            field = f"{path}.tool_calls"
            raise InvalidRequestError(f"{field} is OpenAI's. Send tool_use blocks instead.", field)
        if role == "assistant":
            self._add_reply(path, content)
        elif role == "user":
            self._add_user(path, content)
        else:
            # It stays in its place. Moved to the top, it would change the prompt's beginning.
            self._add("system", path, _parts(f"{path}.content", content))

    def _add_user(self, path: str, content: Any) -> None:
        """Results come first, since templates want them right after their calls."""
        parts: Placed = []
        before = len(self.messages)
        for place, block in _blocks(f"{path}.content", content):
            match block:
                case {"type": "tool_result", "tool_use_id": str(id_)}:
                    result = _parts(f"{place}.content", block.get("content") or [])
                    if block.get("is_error") is True or block.get("status") == "failed":
                        result.insert(0, (place, "Error:"))
                    self._add("tool", place, result, tool_call_id=id_)
                case _:
                    parts += _read_block(place, block)
        if parts or len(self.messages) == before:
            self._add("user", path, parts)

    def _add_reply(self, path: str, content: Any) -> None:
        parts: Placed = []
        thoughts, calls = [], []
        for place, block in _blocks(f"{path}.content", content):
            match block:
                case {"type": "thinking", "thinking": str(text)}:
                    thoughts.append(text or _signed_text(place, block.get("signature")))
                case {"type": "tool_use", "id": str(id_), "name": str(name), "input": dict(given)}:
                    calls.append(ToolCall(id_, name, json.dumps(given, ensure_ascii=False)))
                case _:
                    parts += _read_block(place, block)
        # A reply's text blocks are pieces of one text, so they are joined with no separator.
        texts = [part for _, part in parts if isinstance(part, str)]
        if len(texts) == len(parts):
            parts = [(path, "".join(texts))]
        reasoning = "".join(thoughts) or None
        self._add("assistant", path, parts, tool_calls=tuple(calls), reasoning_content=reasoning)

    def _add(
        self, role: str, path: str, parts: Placed, content_path: str = "", **fields: Any
    ) -> None:
        own, content_path = f"messages[{len(self.messages)}]", content_path or f"{path}.content"
        self.names[own] = path
        self.names[f"{own}.tool_call_id"] = f"{path}.tool_use_id"
        for key in ("content", "tool_calls", "reasoning_content"):
            self.names[f"{own}.{key}"] = content_path
        for index, (place, part) in enumerate(parts):
            if isinstance(part, ImagePart):
                self.names[f"{own}.content[{index}]"] = place
        content = tuple(part for _, part in parts) or ("",)
        # Clients turn a string into one block, and back, as they move `cache_control` along.
        lone_text = content[0] if len(content) == 1 and isinstance(content[0], str) else None
        self.messages.append(Message(role, content if lone_text is None else lone_text, **fields))


def _blocks(path: str, content: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(content, str):
        yield path, {"type": "text", "text": content}
    elif isinstance(content, list):
        yield from ((f"{path}[{index}]", block) for index, block in enumerate(content))
    else:
        raise _wrong(path, content, "a string or an array of blocks")


def _parts(path: str, content: Any) -> Placed:
    return [part for place, block in _blocks(path, content) for part in _read_block(place, block)]


def _read_block(path: str, block: Any) -> Placed:
    """A block that holds text or images."""
    match block:
        case {"type": "text", "text": str(text)}:
            return [(path, text)]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [(path, ImagePart(url))]
        case {
            "type": "image",
            "source": {"type": "base64", "media_type": str(kind), "data": str(data)},
        }:
            return [(path, ImagePart(f"data:{kind};base64,{data}"))]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [*_labels(path, block, "title", "context"), (path, text)]
        case {"type": "document", "source": {"type": "content", "content": content}}:
            inner = _parts(f"{path}.source.content", content)
            return _labels(path, block, "title", "context") + inner
        case {"type": "search_result", "content": content}:
            return _labels(path, block, "title", "source") + _parts(f"{path}.content", content)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [(path, name)]
        case {"type": str(kind)} if kind in _SKIPPED or kind.endswith("_tool_result"):
            return []
        case {"type": str(kind)} if kind in _EXPECTED:
            raise InvalidRequestError(
                f"{path} is a block of the type {kind} that cannot be read; "
                f"expected {_EXPECTED[kind]}.",
                path,
            )
        case dict():
            raise _wrong(f"{path}.type", block.get("type"), f"one of {', '.join(_EXPECTED)}")
    raise _wrong(path, block, "an object with a type")


def _labels(path: str, block: dict[str, Any], *keys: str) -> Placed:
    return [(path, block[key]) for key in keys if block.get(key) and isinstance(block[key], str)]


def _signed_text(path: str, signature: Any) -> str:
    try:
        return unpack_text(signature) if isinstance(signature, str) else ""
    except ValueError:
        raise _wrong(f"{path}.signature", signature, "the one that came with the block") from None


def _wrong(path: str, value: Any, expected: str) -> InvalidRequestError:
    found = "missing" if value is None else quote(value)
    return InvalidRequestError(f"{path} is {found}; expected {expected}.", path)
