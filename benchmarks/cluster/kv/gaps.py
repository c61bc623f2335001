"""Running streams while long prompts arrive: a prefill and a decode worker, against two mixed."""

import asyncio
import statistics
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.cluster.fleet import RunningCluster, Setup
from benchmarks.cluster.kv.figures import Figure, Sizes, require
from instep._bench.replies import TimedReply

_STREAMS = 4
_STREAM_PROMPT_TOKENS = 16


@dataclass(frozen=True, slots=True)
class _Run:
    streams: list[TimedReply]
    prompts: list[TimedReply]

    @property
    def gap(self) -> float:
        """The 99th percentile, of the gaps that end while a long prompt is being read."""
        start, end = self.prompts[0].sent, self.prompts[-1].ended
        pairs = (pair for stream in self.streams for pair in pairwise(stream.arrivals))
        gaps = [later - earlier for earlier, later in pairs if start <= later <= end]
        require(len(gaps) > 1, "The streams ended before a long prompt came. Use larger sizes.")
        return statistics.quantiles(gaps, n=100, method="inclusive")[-1]

    @property
    def first_token(self) -> float:
        return statistics.median(reply.first_token_seconds for reply in self.prompts)


async def beside_long_prompts(setup: Setup, sizes: Sizes) -> list[Figure]:
    seeds, figures = range(sizes.rounds), []
    async with setup.fleet(2) as fleet:
        mixed = [await _run(fleet, sizes, seed) for seed in seeds]
    flags = f"--prefill-workers 1 --prefill-threshold {sizes.prefix_tokens}"
    async with setup.fleet(1, flags) as fleet:
        await fleet.until(lambda worker: True, 2)
        apart = [await _run(fleet, sizes, seed) for seed in seeds]
        count = sum(len(run.prompts) for run in apart)
        await fleet.metric("prefills_total:completed", at_least=count)
    for both, own in zip(mixed, apart, strict=True):
        same = [s.tokens for s in both.streams] == [s.tokens for s in own.streams]
        require(same, "A stream differs between the two clusters.")
        handed = all(reply.cached_tokens + 1 == reply.prompt_tokens for reply in own.prompts)
        require(handed, "The decode worker computed part of a long prompt.")
        proof = f"{len(own.prompts)} prompts handed on"
        figures += [
            Figure("Streams' 99th-percentile gap, with a prefill worker", both.gap, own.gap, proof),
            Figure("The long prompts' first token", both.first_token, own.first_token, proof),
        ]
    return figures


async def _run(fleet: RunningCluster, sizes: Sizes, seed: int) -> _Run:
    """Long prompts come one after another, until the first stream ends."""
    short, long = fleet.cut(0, _STREAM_PROMPT_TOKENS), fleet.cut(0, sizes.prefix_tokens * 3 // 2)
    prompts: list[TimedReply] = []
    async with asyncio.TaskGroup() as group:
        streams = [
            group.create_task(fleet.answer(short, sizes.prefix_tokens // 3, n, f"{seed}-{n}"))
            for n in range(_STREAMS)
        ]
        await fleet.until(lambda worker: worker.running > 0, fleet.size)
        while not (prompts and any(stream.done() for stream in streams)):
            prompts.append(await fleet.answer(long, 1, seed, f"long-{seed}-{len(prompts)}"))
    return _Run([stream.result() for stream in streams], prompts)
