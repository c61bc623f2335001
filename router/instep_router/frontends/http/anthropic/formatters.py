"""Formats a generation as Anthropic's message object, whole or as a stream of events."""

import hashlib
import json
from collections.abc import Iterator

import orjson

from instep_router.frontends.http.anthropic.schemas import MessagesBody
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.packed_text import pack_text
from instep_router.requests.generation import Generation
from instep_router.types.deltas import CallDelta, join_calls
from instep_router.types.events import Delta

PING: Json = {"type": "ping"}


class MessageFormatter:
    """Formats one generation: call `whole` once, or `events` with each delta."""

    def __init__(self, generation: Generation, body: MessagesBody) -> None:
        self._generation = generation
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._started = False
        self._index = -1
        self._open: str | None = None
        """The type of the block at `_index`, until it is stopped."""
        self._thoughts: list[str] = []
        self._eager_call: int | None = None
        self._held_calls: dict[int, list[CallDelta]] = {}

    def whole(self, choice: Delta) -> Json:
        content: list[Json] = []
        if choice.reasoning:
            shown = "" if self._omits_thinking else choice.reasoning
            signature = self._signature(choice.reasoning)
            content.append({"type": "thinking", "thinking": shown, "signature": signature})
        if choice.text:
            content.append({"type": "text", "text": choice.text})
        for call in choice.calls:
            # As text, so that numbers keep their digits.
            content.append(_tool_use(call) | {"input": orjson.Fragment(_whole_input(call))})
        return self._message() | {"content": content} | self._ending(choice)

    def events(self, delta: Delta) -> list[Json]:
        """Never empty, or a client would give up while thinking or a call is held back."""
        return list(self._events(delta)) or [PING]

    def _events(self, delta: Delta) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message(opening=True)}
        if delta.reasoning:
            if self._open != "thinking":
                yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
            self._thoughts.append(delta.reasoning)
            if not self._omits_thinking:
                yield self._gain({"type": "thinking_delta", "thinking": delta.reasoning})
        # The open call goes on first, since text in the same delta came after it.
        going_on = [call for call in delta.calls if call.index == self._eager_call]
        for call in going_on:
            yield self._input(call.arguments)
        if delta.text:
            if self._open != "text":
                yield from self._begin({"type": "text", "text": ""})
            yield self._gain({"type": "text_delta", "text": delta.text})
        for call in delta.calls[len(going_on) :]:
            yield from self._take_call(call)
        for index in delta.malformed:
            self._held_calls.pop(index, None)
        if delta.finish:
            yield from self._finish(delta)

    def _take_call(self, call: CallDelta) -> Iterator[Json]:
        """A call is held until the end, unless its tool asks otherwise.

        A stream cannot take back a call that turns out malformed, and Anthropic's SDKs would
        run it with the arguments so far.
        """
        if call.name in self._eager_tools and not self._held_calls:
            yield from self._begin(_tool_use(call))
            self._eager_call = call.index
            yield self._input(call.arguments)
        elif call.id is not None or call.index in self._held_calls:
            self._held_calls.setdefault(call.index, []).append(call)

    def _finish(self, delta: Delta) -> Iterator[Json]:
        for call in join_calls(piece for held in self._held_calls.values() for piece in held):
            yield from self._begin(_tool_use(call))
            yield self._input(_whole_input(call))
        yield from self._stop()
        yield {"type": "message_delta", "delta": self._ending(delta), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _stop(self) -> Iterator[Json]:
        if self._open == "thinking":
            signature = self._signature("".join(self._thoughts))
            self._thoughts.clear()
            yield self._gain({"type": "signature_delta", "signature": signature})
        if self._open:
            self._open = self._eager_call = None
            yield {"type": "content_block_stop", "index": self._index}

    def _signature(self, thinking: str) -> str:
        """A thinking block's signature. It is never verified, but clients drop unsigned blocks."""
        if self._omits_thinking:  # Then it carries the text to the next turn.
            return pack_text(thinking)
        return hashlib.sha256(thinking.encode()).hexdigest()

    def _gain(self, gain: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": gain}

    def _input(self, text: str) -> Json:
        return self._gain({"type": "input_json_delta", "partial_json": text})

    def _message(self, *, opening: bool = False) -> Json:
        generation = self._generation
        return {
            "id": f"msg_{generation.id}",
            "type": "message",
            "role": "assistant",
            "model": generation.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(opening=opening),
            "seed": generation.seed,
            "system_fingerprint": generation.fingerprint,
        }

    def _usage(self, *, opening: bool = False) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if opening else usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": 0 if opening else usage.reasoning_tokens},
        }

    def _ending(self, delta: Delta) -> Json:
        if delta.finish == "tool_calls":
            reason = "tool_use"
        elif delta.finish == "length":
            lowered = self._generation.choices[0].job.sampling.max_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if lowered else "max_tokens"
        elif delta.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _tool_use(call: CallDelta) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}


def _whole_input(call: CallDelta) -> str:
    """A call that `max_tokens` cut off has no input."""
    try:
        # Numbers stay text, since Python refuses to read one with thousands of digits.
        whole = isinstance(json.loads(call.arguments, parse_int=str), dict)
    except (ValueError, RecursionError):
        whole = False
    return call.arguments if whole else "{}"
