"""Sends requests at one level of load."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from instep._bench.errors import RequestError
from instep._bench.replies import TimedReply

_REQUESTS_PER_CLIENT = 4
_SECONDS_AT_A_RATE = 30
_FEWEST_REQUESTS = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Level:
    """A level of load: closed loop with `concurrency`, or Poisson arrivals with `rate`."""

    concurrency: int | None = None
    """So many clients, each of which sends its next request when its last has ended."""
    rate: float | None = None
    """Or so many requests a second, at random moments, however many are still running."""

    def __str__(self) -> str:
        return f"{self.rate:g} a second" if self.rate else f"{self.concurrency} at a time"

    @property
    def usual_requests(self) -> int:
        if self.rate:
            return max(1, round(self.rate * _SECONDS_AT_A_RATE))
        return max(_FEWEST_REQUESTS, (self.concurrency or 1) * _REQUESTS_PER_CLIENT)


@dataclass(slots=True)
class LoadTrial:
    """The requests of one level of load. It fills as they end, so an interrupt keeps figures."""

    level: Level
    replies: list[TimedReply] = field(default_factory=list)
    failures: list[RequestError] = field(default_factory=list)
    seconds: float = 0.0
    """From the first request to the last one's end."""

    async def run(
        self, requests: int, send: Callable[[], Awaitable[TimedReply]], on_end: Callable[[], object]
    ) -> None:
        start = time.perf_counter()
        turns = iter(range(requests))

        async def request() -> None:
            try:
                self.replies.append(await send())
            except RequestError as error:
                self.failures.append(error)
            self.seconds = time.perf_counter() - start
            on_end()

        async def client() -> None:
            for _ in turns:
                await request()

        async with asyncio.TaskGroup() as tasks:
            if self.level.rate:
                # Seeded, so that two servers meet the same bursts.
                chance, due = random.Random(0), start
                for _ in turns:
                    await asyncio.sleep(max(0, due - time.perf_counter()))
                    tasks.create_task(request())
                    due += chance.expovariate(self.level.rate)
            else:
                for _ in range(min(requests, self.level.concurrency or 1)):
                    tasks.create_task(client())
