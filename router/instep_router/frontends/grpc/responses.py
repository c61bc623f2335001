"""The responses that carry generated choices."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.access.request_context import current_request
from instep_router.frontends.grpc import to_proto
from instep_router.frontends.grpc.packing import pack
from instep_router.limits.pacing import PerLoop
from instep_router.requests.generation import Generation
from instep_router.requests.resume import prompt_digest
from instep_router.router import Router
from instep_router.types.events import Delta
from instep_router.types.request import Request

T = TypeVar("T", bound=Message)

# gRPC takes a message only whole, so few large ones may exist at once. Sizes are estimates.
_BYTES_PER_LOGPROB = 32
_BYTES_PER_TOKEN = 8
INLINE_BYTES = 16 * 1024
SMALL_BYTES = 256 * 1024
MEDIUM_BYTES = 8 * 2**20
_MEDIUM_RESPONSES = PerLoop(lambda: asyncio.Semaphore(4))
_LARGE_RESPONSES = PerLoop(lambda: asyncio.Semaphore(1))


async def unary_response(router: Router, request: Request, kind: Callable[..., T]) -> T:
    with await router.generate(request) as generation:
        builder = ResponseBuilder(generation, router.tokenizer)
        return await builder.build(kind, await generation.collect(), last=True)


async def stream_responses(
    router: Router, request: Request, kind: Callable[..., T]
) -> AsyncGenerator[T, None]:
    with await router.generate(request) as generation:
        builder = ResponseBuilder(generation, router.tokenizer)
        first: dict[str, Any] = {"prompt_digest": prompt_digest(generation.choices[0].job)}
        async for deltas in generation:
            yield await builder.build(kind, deltas, **first)
            builder.sent()
            first = {}
    yield await builder.build(kind, (), last=True, **first)


class ResponseBuilder:
    """Builds a generation's response messages.

    A large one waits for a slot, and keeps it until `sent` or the end of the call.
    """

    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self._tokenizer = tokenizer
        self._alternatives = generation.choices[0].job.sampling.logprobs
        self._slot: tuple[asyncio.Semaphore, asyncio.Task[Any]] | None = None

    async def build(
        self, kind: Callable[..., T], deltas: Sequence[Delta], *, last: bool = False, **fields: Any
    ) -> T:
        generation = self._generation
        fields |= {
            "id": generation.id,
            "model": generation.model,
            "created": generation.created,
            "seed": generation.seed,
            "system_fingerprint": generation.fingerprint,
            "usage": to_proto.usage(generation.usage) if last else None,
        }
        size = sum(map(self._size, deltas))
        # A caller in this process reads the message itself.
        if size <= INLINE_BYTES or not current_request().request_id:
            scored = self._alternatives is not None
            choices = [to_proto.choice(delta, self._tokenizer, scored=scored) for delta in deltas]
            return kind(choices=choices, **fields)
        if size > SMALL_BYTES:
            await self._take_slot(_MEDIUM_RESPONSES if size <= MEDIUM_BYTES else _LARGE_RESPONSES)
        return cast(T, await pack(kind(**fields), deltas, self._tokenizer, self._alternatives))

    def sent(self, *_: object) -> None:
        if self._slot:
            (slots, call), self._slot = self._slot, None
            call.remove_done_callback(self.sent)
            slots.release()

    async def _take_slot(self, pool: PerLoop[asyncio.Semaphore]) -> None:
        self.sent()
        slots, call = pool.get(), asyncio.current_task()
        assert call is not None
        await slots.acquire()
        self._slot = slots, call
        call.add_done_callback(self.sent)

    def _size(self, delta: Delta) -> int:
        echoed = _bytes(len(delta.echo.tokens), delta.echo.alternatives) if delta.echo else 0
        return echoed + _bytes(len(delta.tokens), self._alternatives)


def _bytes(tokens: int, alternatives: int | None) -> int:
    scores = 0 if alternatives is None else 1 + alternatives
    return tokens * (_BYTES_PER_TOKEN + scores * _BYTES_PER_LOGPROB)
