"""The benchmark's rows, by their names on the command line."""

import sys
from collections.abc import Iterable
from enum import StrEnum, auto

from benchmarks.cluster.fleet import Setup
from benchmarks.cluster.kv import gaps, moves, throughput
from benchmarks.cluster.kv.figures import Figure, Sizes, report


class Row(StrEnum):
    DISK = auto()
    PEER = auto()
    AGENTS = auto()
    GAPS = auto()
    DRAIN = auto()
    OVERHEAD = auto()


_MEASURES = {
    Row.DISK: moves.from_disk,
    Row.PEER: moves.from_peer,
    Row.AGENTS: throughput.with_hits,
    Row.GAPS: gaps.beside_long_prompts,
    Row.DRAIN: moves.in_a_drain,
    Row.OVERHEAD: throughput.without_hits,
}


async def measure(setup: Setup, sizes: Sizes, rows: Iterable[Row]) -> list[Figure]:
    figures = []
    for row in rows:
        found = await _MEASURES[row](setup, sizes)
        # At once, so that a later row's failure loses nothing.
        print(report(found), end="\n\n", file=sys.stderr)
        figures += found
    return figures
