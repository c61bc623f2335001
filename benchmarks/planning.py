"""Times the scheduler alone, with no model: planning a step, and finding a cached prefix.

Usage: python -m benchmarks.planning
"""

import argparse
import random
import statistics
import time
import tracemalloc
from collections.abc import Iterable

from benchmarks.report import table
from instep_core.messages import Job
from instep_core.prefixes import make_items
from instep_core.sampling import Sampling
from instep_workers.engine.plan import StepPlan, check_plan
from instep_workers.engine.scheduler import Scheduler
from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.pool import Pool
from instep_workers.kv_cache.storage import Storage, pages_for
from instep_workers.kv_cache.table import PositionTable

_CROWDS = ((16, 800), (160, 800), (16, 8000), (256, 256), (256, 800))
_PREFIX_COUNTS = (1000, 10_000)
_PREFIX_TOKENS = 64
_STEPS = 128
_VOCABULARY = 49152


class _Bench:
    def __init__(self, sequences: int, tokens: int) -> None:
        """With room for so many sequences of that length."""
        pages = Pool(sequences * (pages_for(tokens) + 2))
        self.storage = Storage(windows=(None,), pages=pages, copy_page=lambda source, copy: None)
        self.scheduler = Scheduler(self.storage, sequences * tokens, sequences, time.monotonic)
        self._chance = random.Random(0)

    def prompt(self, length: int) -> tuple[int, ...]:
        return tuple(self._chance.choices(range(_VOCABULARY), k=length))

    def table(self, prompt: Iterable[int]) -> PositionTable:
        return PositionTable(self.storage, make_items(prompt, ()))

    def add(self, name: str, prompt: tuple[int, ...]) -> None:
        job = Job(id=name, prompt=prompt, sampling=Sampling(seed=0, max_tokens=2 * _STEPS))
        self.scheduler.add(Sequence(job, self.table(prompt), len(prompt) + 2 * _STEPS, 0.0))

    def commit(self, plan: StepPlan) -> None:
        for span in plan:
            self.scheduler.commit(sequence := self.scheduler.running[span.seq])
            sequence.table.append([1])


def step_seconds(sequences: int, context: int) -> list[float]:
    """The medians of planning, checking and committing a step that gives each one token."""
    bench = _Bench(sequences, context + _STEPS)
    for index in range(sequences):
        bench.add(str(index), bench.prompt(context))
    bench.commit(bench.scheduler.plan())
    steps = []
    for _ in range(_STEPS):
        start = time.perf_counter()
        plan = bench.scheduler.plan()
        planned = time.perf_counter()
        breaches = check_plan(plan, bench.scheduler.running, bench.storage, _VOCABULARY)
        checked = time.perf_counter()
        bench.commit(plan)
        steps.append((planned - start, checked - planned, time.perf_counter() - checked))
        if breaches or [len(span.items) for span in plan] != [1] * sequences:
            raise RuntimeError("A step did not give each sequence one token.")
    return [statistics.median(part) for part in zip(*steps, strict=True)]


def lookup_cost(prefixes: int) -> tuple[float, float]:
    """The median seconds to find one of so many cached prompts, and the bytes kept for each."""
    bench = _Bench(prefixes, _PREFIX_TOKENS)
    prompts = [bench.prompt(_PREFIX_TOKENS) for _ in range(prefixes)]
    tracemalloc.start()
    for prompt in prompts:
        bench.add("only", prompt)
        bench.commit(bench.scheduler.plan())
        bench.scheduler.remove("only")
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    seconds = []
    for asked in map(bench.table, prompts[:: max(1, prefixes // _STEPS)]):
        start = time.perf_counter()
        match = bench.scheduler.cache.match(asked, _PREFIX_TOKENS)
        seconds.append(time.perf_counter() - start)
        if match.prefix.length != _PREFIX_TOKENS:
            raise RuntimeError("A cached prompt was not found.")
    return statistics.median(seconds), kept / prefixes


def main() -> None:
    steps = [
        [f"{count:,}", f"{context:,}", *(f"{1e3 * s:.3f} ms" for s in step_seconds(count, context))]
        for count, context in _CROWDS
    ]
    print(table(["Running", "Context", "Plan", "Check", "Commit"], steps), end="\n\n")
    lookups = []
    for count in _PREFIX_COUNTS:
        seconds, size = lookup_cost(count)
        lookups.append([f"{count:,}", f"{1e6 * seconds:.1f} µs", f"{size:,.0f}"])
    print(table(["Cached prefixes", "Finding one", "Bytes of bookkeeping for each"], lookups))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
