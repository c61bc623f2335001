"""How long a stream stands still when its worker is killed and another is ready."""

import asyncio
import statistics
from dataclasses import dataclass

from benchmarks.cluster.fleet import RunningCluster, Setup
from benchmarks.report import table
from instep._bench.errors import BenchmarkError

_OUTPUT_TOKENS = 256
_TOKENS_BEFORE_THE_KILL = 32


@dataclass(frozen=True, slots=True)
class Pause:
    seconds: float
    tokens: int
    """Of the prompt and of the answer so far, which the other worker had to compute."""
    computing_seconds: float
    """To the first token of a new request of that length, in an idle cluster."""


async def measure(setup: Setup, rounds: int, prompt_tokens: int) -> list[Pause]:
    async with setup.fleet(2) as fleet:
        return [await _one_kill(fleet, number, prompt_tokens) for number in range(rounds)]


def report(pauses: list[Pause]) -> str:
    rows = [[str(p.tokens), f"{p.seconds:.2f} s", f"{p.computing_seconds:.2f} s"] for p in pauses]
    beyond = statistics.median(p.seconds - p.computing_seconds for p in pauses)
    return (
        table(["Tokens so far", "Pause", "Computing them again"], rows)
        + f"\n\nThe median pause is {beyond:+.2f} s over the computing. No answer changed."
    )


async def _one_kill(fleet: RunningCluster, seed: int, prompt_tokens: int) -> Pause:
    # Each salt has a cache of its own, so that no run is helped by another.
    prompt = fleet.cut(0, prompt_tokens)
    alone = await fleet.answer(prompt, _OUTPUT_TOKENS, seed, f"alone-{seed}")
    due = {
        worker.id: worker.computed_tokens_total + prompt_tokens + _TOKENS_BEFORE_THE_KILL
        for worker in await fleet.until(lambda worker: not worker.running, fleet.size)
    }
    stream = asyncio.create_task(fleet.answer(prompt, _OUTPUT_TOKENS, seed, f"moved-{seed}"))
    [victim] = await fleet.until(lambda worker: worker.computed_tokens_total >= due[worker.id])
    fleet.kill(victim)
    moved = await stream
    if moved.tokens != alone.tokens:
        raise BenchmarkError("The answer that moved differs from its lone run.")
    del due[victim.id]
    if not any(w.computed_tokens_total >= due[w.id] for w in await fleet.workers() if w.id in due):
        raise BenchmarkError("The answer ended before the kill. Use a slower model.")
    await fleet.replaced(victim)

    seconds = max(moved.gaps)
    # A chunk holds one token, unless steps are so short that the worker joins them.
    given = (moved.gaps.index(seconds) + 1) * _OUTPUT_TOKENS // len(moved.arrivals)
    again = await fleet.answer([*prompt, *moved.tokens[:given]], 1, seed, f"again-{seed}")
    return Pause(seconds, prompt_tokens + given, again.first_token_seconds)
