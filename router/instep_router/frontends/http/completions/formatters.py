"""Formats a generation as OpenAI's chat and completion objects, whole or in chunks."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.frontends.http.completions.logprobs import (
    CompletionLogprobs,
    chat_logprobs,
    prompt_logprobs,
)
from instep_router.frontends.http.completions.schemas import GenerationBody
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.pieces import LazyArray
from instep_router.requests.generation import Generation
from instep_router.types.deltas import CallDelta
from instep_router.types.events import Delta, Usage


class ResponseFormatter(ABC):
    """Formats a generation's deltas as OpenAI's JSON objects.

    What it returns may hold a `LazyArray`. Write each object before asking for the next.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, body: GenerationBody, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self._tokenizer = tokenizer
        self._with_ids = body.return_token_ids
        self._with_logprobs = generation.choices[0].job.sampling.logprobs is not None
        self._with_prompt_logprobs = body.prompt_logprobs is not None
        self._begun: set[int] = set()
        self._head: Json = {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": generation.created,
            "model": generation.model,
            "system_fingerprint": generation.fingerprint,
            "seed": generation.seed,
        }
        if body.stream_options.include_usage:
            self._head["usage"] = None
        options = body.stream_options
        self._with_running_usage = options.include_usage and options.continuous_usage_stats
        self._sent_tokens: defaultdict[int, int] = defaultdict(int)

    @abstractmethod
    def whole(self, choices: Sequence[Delta]) -> Json: ...

    def chunks(self, delta: Delta) -> Iterator[Json]:
        self._sent_tokens[delta.index] += len(delta.tokens)
        return self._chunks(delta)

    def with_usage(self, choices: Iterable[Json]) -> Json:
        return self._head | {
            "choices": LazyArray(choices),
            "usage": _usage(self._generation.usage),
        }

    @abstractmethod
    def _chunks(self, delta: Delta) -> Iterator[Json]: ...

    def _begin(self, delta: Delta) -> bool:
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        return first

    def _chunk(self, choice: Json, *, opening: bool = False) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._with_running_usage:
            # As in vLLM, it counts this choice alone.
            prompt = len(self._prompt(choice["index"]))
            sent = 0 if opening else self._sent_tokens[choice["index"]]
            counts = {"prompt_tokens": prompt, "completion_tokens": sent}
            chunk["usage"] = counts | {"total_tokens": prompt + sent}
        return chunk

    def _prompt(self, index: int) -> tuple[int, ...]:
        return self._generation.prompts[index // self._generation.n]

    def _prompt_ids(self, index: int) -> Json:
        return {"prompt_token_ids": self._prompt(index)} if self._with_ids else {}

    def _prompt_logprobs(self, delta: Delta) -> Json:
        if not (self._with_prompt_logprobs and delta.echo):
            return {}
        return {"prompt_logprobs": prompt_logprobs(self._tokenizer, delta.echo)}

    def _token_ids(self, delta: Delta) -> Json:
        return {"token_ids": delta.tokens} if self._with_ids else {}

    def _shows_tokens(self, delta: Delta) -> bool:
        return bool(delta.text or (delta.tokens and (self._with_ids or self._with_logprobs)))


class ChatFormatter(ResponseFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, choices: Sequence[Delta]) -> Json:
        formatted = (
            {
                "index": choice.index,
                "message": _message(choice),
                "logprobs": self._logprobs(choice),
                "finish_reason": choice.finish,
                **self._token_ids(choice),
            }
            for choice in choices
        )
        return self.with_usage(formatted) | self._prompt_ids(0) | self._prompt_logprobs(choices[0])

    def _chunks(self, delta: Delta) -> Iterator[Json]:
        def chunk(change: Json, **fields: Any) -> Json:
            choice = {
                "index": delta.index,
                "delta": change,
                "logprobs": None,
                "finish_reason": None,
            }
            return self._chunk(choice | fields, opening="role" in change)

        if self._begin(delta):
            prompt = self._prompt_ids(0) | self._prompt_logprobs(delta)
            yield chunk({"role": "assistant", "content": ""}) | prompt
        if delta.reasoning or delta.calls or self._shows_tokens(delta):
            yield chunk(_change(delta), logprobs=self._logprobs(delta), **self._token_ids(delta))
        if delta.finish:
            yield chunk({}, finish_reason=delta.finish)

    def _logprobs(self, delta: Delta) -> Json | None:
        return chat_logprobs(self._tokenizer, delta) if self._with_logprobs else None


class CompletionFormatter(ResponseFormatter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, body: GenerationBody, tokenizer: Tokenizer) -> None:
        super().__init__(generation, body, tokenizer)
        self._with_echo = body.echoes
        self._logprobs: dict[int, CompletionLogprobs] = defaultdict(
            lambda: CompletionLogprobs(tokenizer)
        )

    def whole(self, choices: Sequence[Delta]) -> Json:
        return self.with_usage(map(self._choice, choices))

    def _chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.echo or delta.finish or self._shows_tokens(delta):
            yield self._chunk(self._choice(delta))

    def _choice(self, delta: Delta) -> Json:
        prompt_scores = self._prompt_logprobs(delta)
        if delta.echo and not self._with_echo:
            delta = replace(delta, echo=None)
        return {
            "index": delta.index,
            "text": delta.echo.text + delta.text if delta.echo else delta.text,
            "logprobs": self._logprobs[delta.index].format(delta) if self._with_logprobs else None,
            "finish_reason": delta.finish,
            **self._token_ids(delta),
            **(self._prompt_ids(delta.index) if self._begin(delta) else {}),
            **prompt_scores,
        }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_drafts,
            "rejected_prediction_tokens": usage.rejected_drafts,
            "reasoning_tokens": usage.reasoning_tokens,
        },
    }


def _message(choice: Delta) -> Json:
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.calls:
        message |= {"content": choice.text or None, "tool_calls": list(map(_call, choice.calls))}
    return message


def _change(delta: Delta) -> Json:
    calls = [{"index": call.index, **_call(call)} for call in delta.calls]
    gains = {"reasoning_content": delta.reasoning, "content": delta.text, "tool_calls": calls}
    return {name: gain for name, gain in gains.items() if gain} or {"content": ""}


def _call(call: CallDelta) -> Json:
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
