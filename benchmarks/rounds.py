"""Runs the servers in turn, so that a machine's drift falls on all of them alike."""

import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from benchmarks.load import BenchmarkError
from benchmarks.servers import Server, running
from benchmarks.workloads import WARM_UP, Measurement, Workload, cut_text, run_workload, source_text


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    round: int
    server: str
    settings: str
    workload: str
    measurement: Measurement
    startup_seconds: float
    resident_bytes: int


def best_settings(samples: Sequence[Sample], server: str, workload: str) -> str:
    """The settings that were fastest in the first round, where all are tried."""
    trials = [s for s in samples if (s.round, s.server, s.workload) == (1, server, workload)]
    return max(trials, key=lambda sample: sample.measurement.tokens_per_second).settings


async def run_rounds(
    servers: Sequence[Server], workloads: Sequence[Workload], rounds: int
) -> AsyncIterator[Sample]:
    """Each round starts every server afresh, so the same prompts meet an empty cache."""
    samples: list[Sample] = []
    first_tokens: list[int] = []
    for number in range(1, rounds + 1):
        for server in servers:
            chosen = [
                workload
                for workload in workloads
                if number == 1
                or best_settings(samples, server.name, workload.name) == server.settings
            ]
            if not chosen:
                continue
            print(f"Round {number}/{rounds}: {server.name} ({server.settings})", file=sys.stderr)
            async with running(server) as live:
                tokens = await live.tokenize(source_text())
                first_tokens = first_tokens or tokens
                if tokens != first_tokens:
                    raise BenchmarkError(
                        f"It tokenizes the text differently from {servers[0].name}. "
                        "Give both servers the same model."
                    )
                texts = cut_text(tokens)
                await run_workload(WARM_UP, texts[WARM_UP.name], live.client, live.tokenize)
                for workload in chosen:
                    measurement = await run_workload(
                        workload, texts[workload.name], live.client, live.tokenize
                    )
                    speed = measurement.tokens_per_second
                    print(f"  {workload.name}: {speed:.1f} tokens/s", file=sys.stderr)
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
