"""Routing by cache against round-robin, when only the whole cluster can cache all conversations."""

import asyncio
import random
import statistics
from dataclasses import dataclass

from benchmarks.cluster.fleet import RunningCluster, Setup
from benchmarks.report import table
from instep._bench.replies import TimedReply

_ROUTINGS = {"default": "", "round-robin": "--routing round-robin"}
_CONVERSATIONS_PER_WORKER = 4
_TURNS = 4
_TURN_TOKENS = 16
_OUTPUT_TOKENS = 8
_CLIENTS = 2
# Of a worker's cache, over its share of the conversations.
_ROOM = 1.5


@dataclass(frozen=True, slots=True)
class Routed:
    """Without each conversation's first turn, which no cache can help."""

    routing: str
    median_first_token_seconds: float
    cached_share: float


async def measure(setup: Setup, rounds: int, workers: int, prefix_tokens: int) -> list[Routed]:
    length = prefix_tokens + _TURNS * (_TURN_TOKENS + _OUTPUT_TOKENS)
    cache = int(_ROOM * _CONVERSATIONS_PER_WORKER * length)
    results = []
    for number in range(rounds):
        for routing, flags in _ROUTINGS.items():
            async with setup.fleet(workers, f"--cache-tokens {cache} {flags}") as fleet:
                replies = await _converse(fleet, prefix_tokens, random.Random(number))
            cached = sum(reply.cached_tokens for reply in replies)
            share = cached / sum(reply.prompt_tokens or 0 for reply in replies)
            wait = statistics.median(reply.first_token_seconds for reply in replies)
            results.append(Routed(routing, wait, share))
    return results


def report(results: list[Routed]) -> str:
    rows = [
        [r.routing, f"{1000 * r.median_first_token_seconds:,.0f} ms", f"{r.cached_share:.0%}"]
        for r in results
    ]
    by_cache, in_turn = (
        statistics.median(r.median_first_token_seconds for r in results if r.routing == routing)
        for routing in _ROUTINGS
    )
    return (
        table(["Routing", "First token, median", "Prompt tokens cached"], rows)
        + f"\n\nRound-robin takes {in_turn / by_cache:.1f}× as long to the first token."
    )


async def _converse(
    fleet: RunningCluster, prefix_tokens: int, chance: random.Random
) -> list[TimedReply]:
    count, stride = fleet.size * _CONVERSATIONS_PER_WORKER, prefix_tokens + _TURNS * _TURN_TOKENS
    prompts = [fleet.cut(index * stride, prefix_tokens) for index in range(count)]
    clients = asyncio.Semaphore(_CLIENTS)

    async def speak(index: int, turn: int) -> TimedReply:
        prompt = prompts[index]
        prompt += fleet.cut(index * stride + prefix_tokens + turn * _TURN_TOKENS, _TURN_TOKENS)
        async with clients:
            reply = await fleet.answer(prompt, _OUTPUT_TOKENS, index)
        prompt += reply.tokens
        return reply

    replies: list[TimedReply] = []
    for turn in range(_TURNS):
        # In a fixed order, round-robin would meet the same worker each time, or never.
        order = chance.sample(range(count), count)
        replies += await asyncio.gather(*(speak(index, turn) for index in order))
    return replies[count:]
