"""Turns the protocol's responses into results."""

import contextlib
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Literal

from instep._api.results import (
    Choice,
    Chunk,
    EchoedPrompt,
    ModelInfo,
    Reply,
    TokenLogprob,
    ToolCall,
    Usage,
)
from instep_proto.v1 import generation_pb2 as pb

_FINISH_REASONS: dict[int, Literal["stop", "length", "tool_calls"]] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


def model_info(model: Any) -> ModelInfo:
    return ModelInfo(
        name=model.id,
        max_context=model.max_context or None,
        system_fingerprint=model.system_fingerprint or None,
        parent=model.parent or None,
    )


def reply(response: Any) -> Reply:
    return Reply(usage=_usage(response.usage), **_shared_fields(response))


async def chunks(responses: AsyncGenerator[Any, None]) -> AsyncGenerator[Chunk, None]:
    async with contextlib.aclosing(responses):
        async for response in responses:
            usage = _usage(response.usage) if response.HasField("usage") else None
            yield Chunk(usage=usage, **_shared_fields(response))


def _shared_fields(response: Any) -> dict[str, Any]:
    return {
        "choices": tuple(map(_choice, response.choices)),
        "seed": response.seed,
        "system_fingerprint": response.system_fingerprint,
        "truncated": getattr(response, "truncated", False),
    }


def _choice(choice: pb.Choice) -> Choice:
    return Choice(
        index=choice.index,
        text=choice.text,
        token_ids=tuple(choice.token_ids),
        logprobs=_logprobs(choice.logprobs),
        finish_reason=_FINISH_REASONS.get(choice.finish_reason),
        reasoning_content=choice.reasoning_content,
        tool_calls=tuple(
            ToolCall(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
            for call in choice.tool_calls
        ),
        prompt=_prompt(choice.prompt) if choice.HasField("prompt") else None,
    )


def _prompt(prompt: pb.EchoedPrompt) -> EchoedPrompt:
    return EchoedPrompt(
        text=prompt.text, token_ids=tuple(prompt.token_ids), logprobs=_logprobs(prompt.logprobs)
    )


def _logprobs(logprobs: Iterable[pb.TokenLogprob]) -> tuple[TokenLogprob, ...]:
    return tuple(
        TokenLogprob(
            token_id=entry.token_id,
            text=entry.text,
            logprob=entry.logprob if entry.HasField("logprob") else None,
            alternatives=_logprobs(entry.alternatives),
        )
        for entry in logprobs
    )


def _usage(usage: pb.Usage) -> Usage:
    return Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.cached_tokens,
        accepted_prediction_tokens=usage.accepted_prediction_tokens,
        rejected_prediction_tokens=usage.rejected_prediction_tokens,
        reasoning_tokens=usage.reasoning_tokens,
    )
