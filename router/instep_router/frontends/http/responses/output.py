"""Builds a response's output items from a generation's deltas, with the events that tell of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from instep_router.frontends.http.responses.history import item_id
from instep_router.frontends.http.responses.logprobs import TextLogprobs
from instep_router.frontends.http.responses.tools import Toolbox, custom_input
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.packed_text import pack_text
from instep_router.types.deltas import CallDelta
from instep_router.types.events import Delta


class _Kind(NamedTuple):
    type: str
    id_prefix: str
    event: str
    """What the names of its text's events start with."""
    key: str
    """What its whole text is called."""


_MESSAGE = _Kind("message", "msg", "response.output_text", "text")
_REASONING = _Kind("reasoning", "rs", "response.reasoning_text", "text")
_FUNCTION = _Kind("function_call", "fc", "response.function_call_arguments", "arguments")
_CUSTOM = _Kind("custom_tool_call", "ctc", "response.custom_tool_call_input", "input")


@dataclass(slots=True)
class _Item:
    kind: _Kind
    head: Json
    """The fields that it has from the start."""
    place: Json
    """The fields by which an event points to its text."""
    call_index: int | None = None
    status: str = "in_progress"
    text: str = ""
    pieces: list[str] = field(default_factory=list)
    """Its text, until it is finished."""
    scored: range = range(0)
    """Which of the `TextLogprobs` are its own."""


class Output:
    """The output items of one response. One is open at a time, which is what clients expect.

    Its methods yield the stream's events, and do their work only as those are taken.
    """

    def __init__(
        self, response_id: str, toolbox: Toolbox, logprobs: TextLogprobs | None, *, pack: bool
    ) -> None:
        """With `pack`, reasoning also has `encrypted_content`."""
        self._response_id = response_id
        self._toolbox = toolbox
        self._logprobs = logprobs
        self._pack = pack
        self._items: list[_Item] = []
        self._open: _Item | None = None
        self._malformed: set[int] = set()

    def items(self, *, scored: bool) -> list[Json]:
        """Without the calls that broke their format, whose text went to a message."""
        kept = (item for item in self._items if item.call_index not in self._malformed)
        return [self._shown(item, scored=scored) for item in kept]

    def add(self, delta: Delta) -> Iterator[Json]:
        if self._logprobs:
            self._logprobs.add(delta)
        self._malformed |= delta.malformed
        calls = delta.calls
        if calls and calls[0].id is None:  # A continued call precedes this delta's text.
            yield from self._write_call(calls[0])
            calls = calls[1:]
        if delta.reasoning:
            yield from self._write_text(_REASONING, delta.reasoning)
        if delta.text:
            yield from self._write_text(_MESSAGE, delta.text)
        for call in calls:
            yield from self._write_call(call)

    def finish(self, status: str) -> Iterator[Json]:
        """`status` is that of the last item."""
        if status == "completed" and all(item.kind is _REASONING for item in self._items):
            yield from self._begin(_MESSAGE, {"role": "assistant"})  # Clients look for an answer.
        if self._logprobs and (messages := [i for i in self._items if i.kind is _MESSAGE]):
            _score(messages[-1], self._logprobs.take())
        yield from self._close(status)

    def _write_text(self, kind: _Kind, text: str) -> Iterator[Json]:
        if not (self._open and self._open.kind is kind):
            yield from self._begin(kind, {"role": "assistant"} if kind is _MESSAGE else {})
        item = self._items[-1]
        item.pieces.append(text)
        event = {"type": f"{kind.event}.delta", **item.place, "delta": text}
        if kind is _MESSAGE:
            event["logprobs"] = ()
            if self._logprobs:
                event["logprobs"] = self._logprobs.shown(_score(item, self._logprobs.take()))
        yield event

    def _write_call(self, call: CallDelta) -> Iterator[Json]:
        if call.index in self._malformed:
            return
        if call.id is not None:
            tool = self._toolbox.find(call.name or "")
            head = {"call_id": call.id, "name": tool.name}
            if tool.namespace:
                head["namespace"] = tool.namespace
            yield from self._begin(_CUSTOM if tool.custom else _FUNCTION, head, call.index)
        item = self._open
        if call.arguments and item and item.call_index == call.index:
            item.pieces.append(call.arguments)
            if item.kind is _FUNCTION:
                yield {"type": f"{item.kind.event}.delta", **item.place, "delta": call.arguments}

    def _begin(self, kind: _Kind, head: Json, call_index: int | None = None) -> Iterator[Json]:
        yield from self._close("completed")
        index = len(self._items)
        id_ = item_id(kind.id_prefix, self._response_id, index)
        place = {"item_id": id_, "output_index": index}
        item = self._open = _Item(kind, {"type": kind.type, "id": id_, **head}, place, call_index)
        self._items.append(item)
        yield self._item_event("added", item)
        if call_index is None:
            place["content_index"] = 0
            yield {"type": "response.content_part.added", **place, "part": self._part(item)}

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._open) is None:
            return
        self._open, kind = None, item.kind
        item.status = "incomplete" if item.call_index in self._malformed else status
        item.text, item.pieces = "".join(item.pieces), []
        if kind is _CUSTOM:  # Only the whole arguments tell which text is the input.
            item.text = custom_input(item.text)
            yield {"type": f"{kind.event}.delta", **item.place, "delta": item.text}
        done = {"type": f"{kind.event}.done", **item.place, kind.key: item.text}
        if kind is _MESSAGE:
            done["logprobs"] = self._part(item)["logprobs"]
        elif kind is _FUNCTION:
            done["name"] = item.head["name"]
        yield done
        if item.call_index is None:
            yield {"type": "response.content_part.done", **item.place, "part": self._part(item)}
        yield self._item_event("done", item)

    def _item_event(self, stage: str, item: _Item) -> Json:
        return {
            "type": f"response.output_item.{stage}",
            "output_index": item.place["output_index"],
            "item": self._shown(item, scored=True),
        }

    def _shown(self, item: _Item, *, scored: bool) -> Json:
        shown = item.head | {"status": item.status}
        if item.call_index is not None:
            return shown | {item.kind.key: item.text}
        finished = item is not self._open
        shown["content"] = [self._part(item, scored=scored)] if finished else []
        if item.kind is _REASONING:
            shown["summary"] = []
            if self._pack and finished:
                shown["encrypted_content"] = pack_text(item.text)
        return shown

    def _part(self, item: _Item, *, scored: bool = True) -> Json:
        if item.kind is _REASONING:
            return {"type": "reasoning_text", "text": item.text}
        logprobs = self._logprobs.shown(item.scored) if self._logprobs and scored else ()
        return {"type": "output_text", "text": item.text, "annotations": (), "logprobs": logprobs}


def _score(item: _Item, taken: range) -> range:
    """Gives the item the log-probabilities that follow its own, and returns them."""
    item.scored = range(item.scored.start if item.scored else taken.start, taken.stop)
    return taken
