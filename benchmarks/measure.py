"""Runs one workload on one server, and counts its speed."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from benchmarks.workloads import Workload
from instep._bench.client import BenchClient, question
from instep._bench.errors import BenchmarkError
from instep._bench.replies import TimedReply
from instep._bench.summary import latencies, spread

Tokenize = Callable[[str], Awaitable[list[int]]]

# Two cuts of one text may happen to start with the same few tokens.
_CHANCE_OVERLAP = 8
_COST_PAIRS = 6


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    tokens_per_second: float
    seconds: float
    median_first_token_seconds: float
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    tokens_per_step: float = 1.0
    """Of one answer, for each pass of the target model. Only accepted drafts raise it."""
    seconds_per_token: float | None = None
    p99_gap_seconds: float | None = None
    cost: float | None = None
    """The share of time that the workload's options add to greedy answers."""

    def __str__(self) -> str:
        notes = [f"{self.tokens_per_second:.1f} tokens/s"]
        if self.p99_gap_seconds is not None:
            notes.append(f"p99 gap {1000 * self.p99_gap_seconds:.0f} ms")
        if self.cost is not None:
            notes.append(f"{self.cost:+.1%} time over greedy")
        return ", ".join(notes)


async def run_workload(
    workload: Workload, text: Sequence[int], client: BenchClient, tokenize: Tokenize
) -> Measurement:
    if workload.options:
        return await _against_greedy(workload, client)
    shared, own = text[: workload.shared_tokens], text[workload.shared_tokens :]

    async def converse(stream: int) -> list[TimedReply]:
        prompt = list(shared)
        replies: list[TimedReply] = []
        for turn in range(workload.turns):
            if replies:
                # Like a chat client, send the answer back by way of its text.
                prompt += await tokenize(replies[-1].text)
            cut = (stream * workload.turns + turn) * workload.new_tokens
            prompt += own[cut : cut + workload.new_tokens]
            replies.append(await client.complete(prompt, workload.output_tokens))
        if replies[0].cached_tokens > workload.shared_tokens + _CHANCE_OVERLAP:
            raise BenchmarkError(
                f"In {workload.name!r} the server found {replies[0].cached_tokens} tokens of a "
                f"new prompt in its cache; at most {workload.shared_tokens} are shared."
            )
        return replies

    async def ask(stream: int) -> list[TimedReply]:
        # An answer may end early: text past its end would flatter a drafter.
        return [
            await client.chat(question(text), workload.output_tokens, temperature=0)
            for text in workload.questions[stream :: workload.streams]
        ]

    async def intrude() -> list[TimedReply]:
        if not workload.intruder_tokens:
            return []
        prompt = text[-workload.intruder_tokens :]
        # This queues behind the streams, so they are all running when it ends.
        await client.complete(prompt[-2:], 4)
        return [await client.complete(prompt, 1)]

    start = time.perf_counter()
    run_stream = ask if workload.questions else converse
    *conversations, intruders = await asyncio.gather(
        *map(run_stream, range(workload.streams)), intrude()
    )
    replies = [reply for conversation in conversations for reply in conversation]
    measured = _count(workload, replies, time.perf_counter() - start)
    if intruders:
        return replace(measured, p99_gap_seconds=p99_gap_during(intruders[0], replies))
    return measured


def p99_gap_during(intruder: TimedReply, streams: Sequence[TimedReply]) -> float:
    """Gaps from before and after would hide the long ones."""
    gaps = [
        later - earlier
        for stream in streams
        for earlier, later in pairwise(stream.arrivals)
        if later > intruder.sent and earlier < intruder.ended
    ]
    if not (figures := spread(gaps)):
        raise BenchmarkError("No stream was running while the long prompt was computed.")
    return figures.p99


async def _against_greedy(workload: Workload, client: BenchClient) -> Measurement:
    """Short runs by turns, since a machine drifts by more than the few percent that are sought."""
    client = replace(client, ignores_end=True)

    async def run(options: Mapping[str, object]) -> Measurement:
        fields = {"temperature": 0, **options}
        start = time.perf_counter()
        replies = await asyncio.gather(
            *(
                client.chat(question(workload.questions[0]), workload.output_tokens, **fields)
                for _ in range(workload.streams)
            )
        )
        return _count(workload, replies, time.perf_counter() - start)

    await run(workload.options)
    pairs = []
    for _ in range(_COST_PAIRS // 2):
        pairs.append((await run({}), await run(workload.options)))
        costly = await run(workload.options)
        pairs.append((await run({}), costly))
    cost = statistics.median(a.tokens_per_second / b.tokens_per_second for a, b in pairs) - 1
    ranked = sorted((costly for _, costly in pairs), key=lambda run: run.tokens_per_second)
    return replace(ranked[len(ranked) // 2], cost=cost)


def _count(workload: Workload, replies: Sequence[TimedReply], seconds: float) -> Measurement:
    prompt_tokens = sum(reply.prompt_tokens or 0 for reply in replies)
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    steps = sum(max(1, reply.completion_tokens - reply.accepted_drafts) for reply in replies)
    times = latencies(replies)
    pace, gaps = spread(times["per_token"]), spread(times["gap"])
    return Measurement(
        tokens_per_second=(prompt_tokens if workload.counts_input else completion_tokens) / seconds,
        seconds=seconds,
        median_first_token_seconds=statistics.median(times["first_token"]),
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        tokens_per_step=completion_tokens / steps,
        seconds_per_token=pace.p50 if pace else None,
        p99_gap_seconds=gaps.p99 if gaps else None,
    )
