"""Twice the load that the cluster can carry, while its workers are killed in turn."""

import asyncio
import itertools
import random
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.cluster.fleet import RunningCluster, Setup
from benchmarks.report import table
from instep._bench.errors import BenchmarkError, RequestError
from instep._bench.load import Level, LoadTrial
from instep._bench.replies import TimedReply

_WORKERS = 2
_CLIENTS = 16 * _WORKERS
_CASES = 32
# Small, so that queue and caches are soon full, and memory has no reason to grow afterwards.
_FLAGS = f"--max-queued-requests {2 * _CLIENTS} --cache-tokens 4096"
_SALTS = 8
_MEMORY_SAMPLES = 120
_PARTS = 5
_TURNED_AWAY = "429"


@dataclass(frozen=True, slots=True)
class _Case:
    prompt: list[int]
    seed: int
    answer: tuple[int, ...]


@dataclass(slots=True)
class Soak:
    capacity: float = 0.0
    """Requests a second, with clients that wait for their answers."""
    seconds: float = 0.0
    right: int = 0
    wrong: int = 0
    kills: int = 0
    failures: dict[str, int] = field(default_factory=dict)
    """By HTTP status or kind of fault."""
    examples: dict[str, str] = field(default_factory=dict)
    memory: list[tuple[float, int]] = field(default_factory=list)
    """Seconds and resident bytes, at moments when every worker was ready."""

    @property
    def passed(self) -> bool:
        return self.right > 0 and not self.wrong and set(self.failures) <= {_TURNED_AWAY}


async def measure(setup: Setup, minutes: float, kill_seconds: float) -> Soak:
    soak, chance = Soak(), random.Random(0)
    async with setup.fleet(_WORKERS, _FLAGS) as fleet:
        cases = [await _lone_run(fleet, seed, chance) for seed in range(_CASES)]

        async def send() -> TimedReply:
            case, salt = chance.choice(cases), str(chance.randrange(_SALTS))
            try:
                reply = await fleet.answer(case.prompt, len(case.answer), case.seed, salt)
            except RequestError:
                raise
            except BenchmarkError as miscount:
                soak.wrong += 1
                raise RequestError("bad_reply", str(miscount)) from None
            soak.right += reply.tokens == case.answer
            soak.wrong += reply.tokens != case.answer
            return reply

        await (full := LoadTrial(Level(concurrency=_CLIENTS))).run(4 * _CLIENTS, send, lambda: None)
        soak.capacity = len(full.replies) / full.seconds
        trial = LoadTrial(Level(rate=2 * soak.capacity))
        async with asyncio.TaskGroup() as tasks:
            watchers = (
                tasks.create_task(_kill_in_turn(fleet, soak, kill_seconds)),
                tasks.create_task(_watch_memory(fleet, soak, 60 * minutes / _MEMORY_SAMPLES)),
            )
            await trial.run(round(2 * soak.capacity * 60 * minutes), send, lambda: None)
            for watcher in watchers:
                watcher.cancel()
    failures: list[RequestError] = full.failures + trial.failures
    soak.seconds = trial.seconds
    soak.failures = dict(Counter(str(failure.kind) for failure in failures))
    soak.examples = {str(failure.kind): str(failure) for failure in failures}
    return soak


def report(soak: Soak) -> str:
    others = {kind: n for kind, n in soak.failures.items() if kind not in (_TURNED_AWAY, "500")}
    counts = {
        "Kills": soak.kills,
        "Right answers": soak.right,
        "Wrong answers": soak.wrong,
        "429": soak.failures.get(_TURNED_AWAY, 0),
        "500": soak.failures.get("500", 0),
        "Other failures": sum(others.values()),
    }
    span, memory = soak.seconds / _PARTS, []
    for part, samples in itertools.groupby(soak.memory, lambda sample: sample[0] // span):
        size = statistics.median(size for _, size in samples)
        minutes = f"{part * span / 60:.1f}–{(part + 1) * span / 60:.1f}"
        memory.append([minutes, f"{size / 2**20:,.0f} MiB"])
    return "\n\n".join(
        [
            f"{soak.seconds / 60:.1f} minutes at {2 * soak.capacity:.1f} requests a second.",
            table([*counts], [[f"{count:,}" for count in counts.values()]]),
            *(f"{kind}: {said}" for kind, said in soak.examples.items() if kind != _TURNED_AWAY),
            table(["Minutes", "Memory, median"], memory),
        ]
    )


async def _lone_run(fleet: RunningCluster, seed: int, chance: random.Random) -> _Case:
    # Four openings, so that some prompts share a prefix.
    prompt = fleet.cut(64 * (seed % 4), 32) + fleet.cut(256 * (seed + 1), chance.randint(1, 128))
    reply = await fleet.answer(prompt, chance.randint(8, 48), seed, f"alone-{seed}")
    return _Case(prompt, seed, reply.tokens)


async def _kill_in_turn(fleet: RunningCluster, soak: Soak, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        workers = await fleet.until(lambda worker: True, fleet.size)
        fleet.kill(victim := sorted(workers, key=lambda w: w.id)[soak.kills % fleet.size])
        soak.kills += 1
        print(f"Kill {soak.kills}: {soak.right:,} right, {soak.wrong} wrong", file=sys.stderr)
        await fleet.replaced(victim)


async def _watch_memory(fleet: RunningCluster, soak: Soak, seconds: float) -> None:
    start = time.perf_counter()
    while True:
        await fleet.until(lambda worker: True, fleet.size)
        size = await asyncio.to_thread(fleet.live.resident_bytes)
        soak.memory.append((time.perf_counter() - start, size))
        await asyncio.sleep(max(1, seconds))
