"""Answers many requests at once."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from instep._api.arguments import entries
from instep._api.limiter import MAX_AT_ONCE, AdaptiveLimiter
from instep._api.replies import reply
from instep._api.requests import read_options
from instep._api.results import BatchError, Reply
from instep._api.transport import Transport
from instep_core.errors import InstepError, InvalidRequestError
from instep_proto.v1.generation_pb2 import Options
from instep_proto.v1.inference_pb2 import ChatRequest, GenerateRequest

T = TypeVar("T")
Seeds = int | Iterable[int | None] | None


async def answer_all(
    transport: Transport,
    items: Sequence[T],
    request_for: Callable[[T], ChatRequest | GenerateRequest],
    seed: Seeds,
    progress: bool,
) -> list[Reply]:
    from tqdm import tqdm

    seeds = _seed_options(seed, len(items))
    limiter = AdaptiveLimiter()
    waiting = iter(range(len(items)))
    outcomes: dict[int, Reply | Exception] = {}

    async def call(index: int) -> Any:
        # Built only now, so that a large batch does not hold all of its images at once.
        request = request_for(items[index])
        request.options.MergeFrom(seeds[index])
        return await transport.call(request)

    async def work() -> None:
        for index in waiting:
            try:
                outcomes[index] = reply(await limiter.run(partial(call, index)))
            except (InstepError, TimeoutError) as error:
                outcomes[index] = error
            bar.update()

    with tqdm(total=len(items), unit="request", disable=not progress) as bar:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(len(items), MAX_AT_ONCE)):
                workers.create_task(work())
    results = [outcomes[index] for index in range(len(items))]
    replies = [result for result in results if isinstance(result, Reply)]
    if len(replies) < len(results):
        raise BatchError(results)
    return replies


def _seed_options(seed: Seeds, count: int) -> list[Options]:
    """Each request's seed. All are checked before any request is sent."""
    if isinstance(seed, str | bytes) or not isinstance(seed, Iterable):
        return [read_options({"seed": seed})] * count
    seeds = [read_options({"seed": each}) for _, each in entries("seed", seed)]
    if len(seeds) != count:
        raise InvalidRequestError(
            f"seed has {len(seeds)} entries for {count} requests; expected one for each, "
            "or a single integer for all.",
            "seed",
        )
    return seeds
