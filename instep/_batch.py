"""Answers many requests at once."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from google.protobuf.message import Message

from instep._pacing import MOST_AT_ONCE, Pacer
from instep._replies import reply
from instep._results import BatchError, Reply
from instep._transport import Transport
from instep_core.errors import InstepError

T = TypeVar("T")


async def answer_all(
    transport: Transport, items: Sequence[T], request_for: Callable[[T], Message], progress: bool
) -> list[Reply]:
    from tqdm import tqdm

    pacer = Pacer()
    waiting = enumerate(items)
    outcomes: dict[int, Reply | Exception] = {}

    async def answer(item: T) -> Reply:
        # Built only now, so that a large batch does not hold all of its images at once.
        return reply(await pacer.run(lambda: transport.call(request_for(item))))

    async def work() -> None:
        for index, item in waiting:
            try:
                outcomes[index] = await answer(item)
            except (InstepError, TimeoutError) as error:
                outcomes[index] = error
            bar.update()

    with tqdm(total=len(items), unit="request", disable=not progress) as bar:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(len(items), MOST_AT_ONCE)):
                workers.create_task(work())
    results = [outcomes[index] for index in range(len(items))]
    replies = [result for result in results if isinstance(result, Reply)]
    if len(replies) < len(results):
        raise BatchError(results)
    return replies
