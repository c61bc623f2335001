"""The parts that every reply with generated choices has."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, TypeVar

from instep_core.tokenizer import Tokenizer
from instep_proto.v1.generation_pb2 import Choice
from instep_router.events import Delta
from instep_router.generation import Generation
from instep_router.grpc import replies
from instep_router.request import Request
from instep_router.resume import prompt_digest
from instep_router.router import Router

T = TypeVar("T")

# Past this many scores, building a reply on the event loop would delay other streams.
_INLINE_SCORES = 256


async def whole_fields(router: Router, request: Request) -> dict[str, Any]:
    with await router.generate(request) as generation:
        deltas = await generation.collect()
    return await reply_fields(generation, deltas, router.tokenizer, last=True)


async def stream_replies(
    router: Router, request: Request, kind: Callable[..., T]
) -> AsyncGenerator[T, None]:
    with await router.generate(request) as generation:
        first = {"prompt_digest": prompt_digest(generation.choices[0].job)}
        async for deltas in generation:
            yield kind(**await reply_fields(generation, deltas, router.tokenizer), **first)
            first = {}
    yield kind(**await reply_fields(generation, (), router.tokenizer, last=True), **first)


async def reply_fields(
    generation: Generation, deltas: Sequence[Delta], tokenizer: Tokenizer, *, last: bool = False
) -> dict[str, Any]:
    alternatives = generation.choices[0].job.sampling.logprobs

    def build() -> list[Choice]:
        return [replies.choice(d, tokenizer, scored=alternatives is not None) for d in deltas]

    scores = sum(len(d.scores) + (len(d.echo.scores) if d.echo else 0) for d in deltas)
    inline = scores * (1 + (alternatives or 0)) <= _INLINE_SCORES
    return {
        "id": generation.id,
        "model": generation.model,
        "created": generation.created,
        "seed": generation.seed,
        "system_fingerprint": generation.fingerprint,
        "choices": build() if inline else await asyncio.to_thread(build),
        "usage": replies.usage(generation.usage) if last else None,
    }
