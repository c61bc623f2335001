"""Routing by cache against round-robin, when only the whole cluster can cache all conversations."""

import statistics
from dataclasses import dataclass

from benchmarks.cluster.conversations import converse, final_length
from benchmarks.cluster.fleet import Setup
from benchmarks.report import table

_ROUTINGS = {"default": "", "round-robin": "--routing round-robin"}
_CONVERSATIONS_PER_WORKER = 4
_TURNS = 4
# Of a worker's cache, over its share of the conversations.
_ROOM = 1.5


@dataclass(frozen=True, slots=True)
class Routed:
    """Without each conversation's first turn, which no cache can help."""

    routing: str
    median_first_token_seconds: float
    cached_share: float


async def measure(setup: Setup, rounds: int, workers: int, prefix_tokens: int) -> list[Routed]:
    count = workers * _CONVERSATIONS_PER_WORKER
    cache = int(_ROOM * _CONVERSATIONS_PER_WORKER * final_length(prefix_tokens, _TURNS))
    results = []
    for number in range(rounds):
        for routing, flags in _ROUTINGS.items():
            async with setup.fleet(workers, f"--cache-tokens {cache} {flags}") as fleet:
                turns = await converse(fleet, count, prefix_tokens, _TURNS, number)
            replies = [reply for turn in turns[1:] for reply in turn]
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
