"""An `instep serve` with several workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from benchmarks.programs import instep_server
from benchmarks.servers import RunningServer, running
from benchmarks.workloads import source_text
from instep._bench.errors import BenchmarkError
from instep._bench.replies import TimedReply
from instep._cli.client.top_stats import ClusterStats, WorkerStats, sum_metrics

_PATIENCE_SECONDS = 600
_METRIC_POLLS = 50


@dataclass(frozen=True, slots=True)
class RunningCluster:
    live: RunningServer
    size: int
    text: Sequence[int]
    """Tokens of prose, to cut prompts from."""

    async def answer(
        self, prompt: Sequence[int], tokens: int, seed: int, salt: str = ""
    ) -> TimedReply:
        """Sampled, so that a lost seed or position shows."""
        return await self.live.client.complete(
            prompt, tokens, temperature=0.8, seed=seed, cache_salt=salt, return_token_ids=True
        )

    def cut(self, start: int, length: int) -> list[int]:
        if start + length > len(self.text):
            raise BenchmarkError(f"The text has only {len(self.text):,} tokens. Ask for fewer.")
        return list(self.text[start : start + length])

    async def workers(self) -> list[WorkerStats]:
        reply = await self.live.client.endpoint.send("cluster")
        return ClusterStats.model_validate_json(reply.body).workers

    async def until(
        self, wanted: Callable[[WorkerStats], bool], count: int = 1
    ) -> list[WorkerStats]:
        """Waits for so many ready workers of that kind."""
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while True:
                    found = [w for w in await self.workers() if w.state == "ready" and wanted(w)]
                    if len(found) >= count:
                        return found
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise BenchmarkError(f"No such workers after {_PATIENCE_SECONDS} s.") from None

    async def metric(self, name: str, at_least: float = 0) -> float:
        """A name as in `sum_metrics`. A worker's counts may come a moment after its answer."""
        for _ in range(_METRIC_POLLS):
            reply = await self.live.client.endpoint.send("/metrics")
            if (value := sum_metrics(reply.body.decode()).get(name, 0)) >= at_least:
                return value
            await asyncio.sleep(0.1)
        raise BenchmarkError(f"{name} is {value:,.0f}; expected at least {at_least:,.0f}.")

    async def drain(self, worker: WorkerStats) -> None:
        await self.live.client.endpoint.send("cluster/drain", {"worker": worker.id})

    def kill(self, worker: WorkerStats) -> None:
        self.live.kill(worker.pid or 0)

    async def replaced(self, killed: WorkerStats) -> None:
        await self.until(lambda worker: worker.pid != killed.pid, self.size)


@dataclass(frozen=True, slots=True)
class Setup:
    model: str
    flags: str

    @contextlib.asynccontextmanager
    async def fleet(self, workers: int, flags: str = "") -> AsyncIterator[RunningCluster]:
        more = f"--workers {workers} {flags} {self.flags}"
        async with running(instep_server(self.model, None, None, more)) as live:
            fleet = RunningCluster(live, workers, await live.tokenize(source_text()))
            await fleet.until(lambda worker: True, workers)
            yield fleet
