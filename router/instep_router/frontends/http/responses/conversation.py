"""Turns a request's instructions and items into the messages of a chat."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from instep_router.frontends.http.responses.items import (
    CallItem,
    CustomCallItem,
    FunctionCallItem,
    Item,
    MessageItem,
    Part,
    ReasoningItem,
    ResultItem,
    ToolsItem,
)
from instep_router.frontends.http.responses.schemas import OWN_NAMES, ResponseBody
from instep_router.frontends.http.responses.tools import Toolbox, custom_arguments, flat_name
from instep_router.limits.validation import check_count
from instep_router.types.messages import ImagePart, Message, ToolCall
from instep_router.types.output_spec import MAX_TOOLS
from instep_router.types.request import Chat

_FIELD = re.compile(r"(messages|tools)\[(\d+)\](?:\.(\w+))?(.*)")


@dataclass(slots=True)
class _Turn:
    """A message under construction. An answer's reasoning, text and calls make one message."""

    role: str
    path: str
    """Where its first item stands in the request."""
    parts: list[str | ImagePart] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None

    def takes(self, item: Item) -> bool:
        """Whether the assistant's next item is of the same answer. Text alone ends an answer."""
        goes_on = bool(self.calls) or not self.parts or isinstance(item, CallItem)
        return self.role == "assistant" and goes_on

    def message(self) -> Message:
        content: str | tuple[str | ImagePart, ...] | None
        match self.parts:
            case []:
                content = None if self.calls else ""
            case [str(text)]:
                content = text
            case parts:
                content = tuple(parts)
        reasoning = "".join(self.thoughts) or None
        return Message(self.role, content, None, tuple(self.calls), self.call_id, reasoning)


class Conversation:
    """The chat that a request amounts to, and where each of its fields stands in the request."""

    def __init__(self, body: ResponseBody, stored: Sequence[Item], given: Sequence[Item]) -> None:
        instructions = body.instructions
        self._tools = [("tools", body.tools)]
        self._turns = [_Turn("system", "instructions", [instructions])] if instructions else []
        for item in stored:
            self._add(item, "previous_response_id")
        for index, item in enumerate(given):
            self._add(item, f"input[{index}]")
        self.toolbox = Toolbox(self._tools, body.tool_choice, parallel=body.parallel_tool_calls)

    def chat(self) -> Chat:
        return Chat(tuple(turn.message() for turn in self._turns), tool_use=self.toolbox.use)

    def drop_oldest(self, count: int) -> bool:
        """Drops up to `count` of the user's messages, each with its replies. Returns if any went.

        Instructions stay, as does all from the user's last message on.
        """
        starts = [index for index, turn in enumerate(self._turns) if turn.role == "user"]
        if len(starts) < 2:
            return False
        cut = starts[min(count, len(starts) - 1)]
        self._turns[:cut] = [t for t in self._turns[:cut] if t.role in ("system", "developer")]
        return True

    def field_name(self, name: str) -> str:
        """What the caller calls a field of the chat."""
        if not (match := _FIELD.fullmatch(name)):
            return OWN_NAMES.get(name, name)
        kind, index, key, rest = match.groups()
        if kind == "tools":
            return self.toolbox.offered[int(index)].path + (f".{key}{rest}" if key else "")
        turn = self._turns[int(index)]
        if not turn.path.startswith("input") or turn.role == "assistant":
            return turn.path
        if key == "content":
            return f"{turn.path}.{'output' if turn.role == 'tool' else key}{rest}"
        return f"{turn.path}.call_id" if key == "tool_call_id" else turn.path

    def _add(self, item: Item, path: str) -> None:
        match item:
            case MessageItem(role="assistant"):
                parts = self._answer(item, path).parts
                for part in _parts(item.content):
                    # An answer's text comes in pieces where calls stood between them.
                    if parts and isinstance(part, str) and isinstance(parts[-1], str):
                        parts[-1] += part
                    else:
                        parts.append(part)
            case MessageItem():
                self._turns.append(_Turn(item.role, path, [*_parts(item.content)]))
            case ReasoningItem() if text := item.text:
                self._answer(item, path).thoughts.append(text)
            case FunctionCallItem():
                self._add_call(item, item.arguments, path)
            case CustomCallItem():
                self._add_call(item, custom_arguments(item.input), path)
            case ToolsItem():
                check_count("input", len(self._tools), MAX_TOOLS, "lists of tools")
                self._tools.append((f"{path}.tools", item.tools))
            case ResultItem():
                self._turns.append(
                    _Turn("tool", path, [*_parts(item.output)], call_id=item.call_id)
                )

    def _add_call(self, item: CallItem, arguments: str, path: str) -> None:
        call = ToolCall(item.call_id, flat_name(item.name, item.namespace), arguments)
        self._answer(item, path).calls.append(call)

    def _answer(self, item: Item, path: str) -> _Turn:
        if not (self._turns and self._turns[-1].takes(item)):
            self._turns.append(_Turn("assistant", path))
        return self._turns[-1]


def _parts(parts: Sequence[Part]) -> Iterator[str | ImagePart]:
    for part in parts:
        yield ImagePart(part.image_url or "") if part.type == "input_image" else part.text or ""
