"""Compares cache-aware routing with round-robin on many simulated workers.

Routers, schedulers and caches are the real ones. A step takes the time of a formula, on a virtual
clock, so the result is the same on every machine.

Usage: python -m benchmarks.routing [--workers 64] [--recurrent]
"""

import argparse
import asyncio
import importlib
import random
import statistics
import tempfile
from dataclasses import dataclass, field

from benchmarks.report import table
from instep_core.checkpoint.model_files import ModelFiles
from instep_router.config import Routing
from instep_router.router import Router
from instep_router.types.request import Encoded, Request, RequestOptions

# By name, so that the type checker stays out of the tests, which are not typed.
clock, machines, toy = (
    importlib.import_module(f"tests.simulator.{name}") for name in ("clock", "machines", "model")
)

_ROUTERS = 2
_CONVERSATIONS_PER_WORKER = 4
_TURNS = 6
_SYSTEM_TOKENS = 200
_OPENING_TOKENS = 1500
_QUESTION_TOKENS = 50
_ANSWER_TOKENS = 40
_MEAN_PAUSE_SECONDS = 10.0
_CACHE_TOKENS = 16384
_SNAPSHOTS = 48
_STEP_SECONDS = 0.02
_TOKEN_SECONDS = 0.0005


@dataclass
class RoutingResult:
    """Of every turn but a conversation's first, which no routing can help."""

    first_token_seconds: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.first_token_seconds)


def _text(chance: random.Random, length: int) -> tuple[int, ...]:
    return tuple(chance.choices(range(toy.END_TOKEN), k=length))


async def _converse(routers: list[Router], seed: int, outcome: RoutingResult) -> None:
    chance, loop = random.Random(seed), asyncio.get_running_loop()
    tokens = _text(random.Random(-1 << 32), _SYSTEM_TOKENS) + _text(chance, _OPENING_TOKENS)
    options = RequestOptions(seed=seed, max_tokens=_ANSWER_TOKENS, ignore_eos=True)
    for turn in range(_TURNS):
        await asyncio.sleep(chance.expovariate(1 / _MEAN_PAUSE_SECONDS))
        tokens += _text(chance, _QUESTION_TOKENS)
        request = Request(prompts=(Encoded(tokens, (_SYSTEM_TOKENS,)),), options=options)
        asked, arrivals = loop.time(), []
        with await chance.choice(routers).generate(request) as generation:
            async for [delta] in generation:
                arrivals.append(loop.time())
                tokens += delta.tokens
        if turn:
            outcome.first_token_seconds.append(arrivals[0] - asked)
            outcome.prompt_tokens += generation.usage.prompt_tokens
            outcome.cached_tokens += generation.usage.cached_tokens


async def simulate(
    files: ModelFiles, routing: Routing, workers: int, recurrent: bool
) -> RoutingResult:
    routers = [machines.make_router(files, routing=routing) for _ in range(_ROUTERS)]
    for number in range(workers):
        worker = machines.SimWorker(
            f"worker-{number}",
            toy.ToyModel(
                toy.Layout(recurrent=recurrent), _CACHE_TOKENS // 16, max_snapshots=_SNAPSHOTS
            ),
            max_context=4096,
            step_tokens=256,
            step_seconds=lambda tokens: _STEP_SECONDS + tokens * _TOKEN_SECONDS,
        )
        for router in routers:
            router.pool.attach(worker.id, worker.info, machines.SimLink(worker))
    outcome = RoutingResult()
    seeds = range(workers * _CONVERSATIONS_PER_WORKER)
    await asyncio.gather(*(_converse(routers, seed, outcome) for seed in seeds))
    for router in routers:
        await router.close()
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--recurrent", action="store_true", help="reuse needs a snapshot too")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        files = toy.save_model_files(folder)
        outcomes: dict[str, RoutingResult] = {
            routing: clock.run(simulate(files, routing, arguments.workers, arguments.recurrent))
            for routing in ("round-robin", "cache-aware")
        }
    rows = [
        [
            routing,
            f"{1e3 * outcome.median:.0f} ms",
            f"{1e3 * statistics.quantiles(outcome.first_token_seconds, n=20)[-1]:.0f} ms",
            f"{outcome.cached_tokens / outcome.prompt_tokens:.0%}",
        ]
        for routing, outcome in outcomes.items()
    ]
    print(table(["Routing", "First token, median", "95th percentile", "Prompt cached"], rows))
    ratio = outcomes["round-robin"].median / outcomes["cache-aware"].median
    print(f"\nRound-robin's median is {ratio:.1f} times that of cache-aware routing.")


if __name__ == "__main__":
    main()
