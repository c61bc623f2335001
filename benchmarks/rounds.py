"""Runs the servers in turn, so that a machine's drift falls on all of them alike."""

import statistics
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from benchmarks.measure import Measurement, run_workload
from benchmarks.servers import Server, running
from benchmarks.workloads import WARM_UP, Workload, cut_text, source_text
from instep._bench.errors import BenchmarkError


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    round: int
    server: str
    settings: str
    workload: str
    measurement: Measurement
    startup_seconds: float
    resident_bytes: int


@dataclass(frozen=True, slots=True)
class Pin:
    """Spares the first round some trials, where it is known which settings win."""

    workloads: Sequence[str]
    flags: str

    def fits(self, server: Server) -> bool:
        return f" {' '.join(self.flags.split())} " in f" {server.settings} "


def best_settings(samples: Sequence[Sample], server: str, workload: str) -> str:
    """Of the settings that ran most often, the fastest. A lucky first round cannot win alone."""
    speeds = defaultdict(list)
    for sample in samples:
        if (sample.server, sample.workload) == (server, workload):
            speeds[sample.settings].append(sample.measurement.tokens_per_second)
    return max(speeds, key=lambda name: (len(speeds[name]), statistics.median(speeds[name])))


def _contenders(
    servers: Sequence[Server], name: str, workload: Workload, pins: Sequence[Pin]
) -> list[str]:
    """The settings of one program that the pins leave. A pin for another program leaves all."""
    left = [server for server in servers if server.name == name]
    if workload.intruder_tokens:
        # Without a slot for the long prompt, the streams would not run beside it.
        left = [server for server in left if not server.slots or server.slots > workload.streams]
    for pin in pins:
        if workload.name in pin.workloads:
            left = list(filter(pin.fits, left)) or left
    return [server.settings for server in left]


async def run_rounds(
    servers: Sequence[Server],
    workloads: Sequence[Workload],
    rounds: int,
    pins: Sequence[Pin] = (),
    earlier: Sequence[Sample] = (),
) -> AsyncIterator[Sample]:
    """Each round starts every server afresh, so the same prompts meet an empty cache."""
    samples = list(earlier)
    first_tokens: list[int] = []

    def is_due(number: int, server: Server, workload: Workload) -> bool:
        left = _contenders(servers, server.name, workload, pins)
        own = [s for s in samples if (s.server, s.workload) == (server.name, workload.name)]
        if not left or any((s.round, s.settings) == (number, server.settings) for s in own):
            return False
        if number == 1:
            return server.settings in left
        tried = [sample for sample in own if sample.settings in left]
        return server.settings == best_settings(tried, server.name, workload.name)

    for number in range(1, rounds + 1):
        for server in servers:
            if not (due := [w for w in workloads if is_due(number, server, w)]):
                continue
            print(f"Round {number}/{rounds}: {server.name} ({server.settings})", file=sys.stderr)
            async with running(server) as live:
                print(f"  first token after {live.startup_seconds:.1f} s", file=sys.stderr)
                tokens = await live.tokenize(source_text())
                first_tokens = first_tokens or tokens
                if tokens != first_tokens:
                    raise BenchmarkError(
                        "It tokenizes the text differently from the server before it. "
                        "Give all servers the same model."
                    )
                texts = cut_text(tokens)
                await run_workload(WARM_UP, texts[WARM_UP.name], live.client, live.tokenize)
                for workload in due:
                    measurement = await run_workload(
                        workload, texts[workload.name], live.client, live.tokenize
                    )
                    print(f"  {workload.name}: {measurement}", file=sys.stderr)
                    sample = Sample(
                        round=number,
                        server=server.name,
                        settings=server.settings,
                        workload=workload.name,
                        measurement=measurement,
                        startup_seconds=live.startup_seconds,
                        resident_bytes=live.resident_bytes(),
                    )
                    samples.append(sample)
                    yield sample
