"""Chunked prefill: where a sequence's next chunk ends, and what it takes from the step."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.storage import SNAPSHOTS_PER_STEP

# A row of logits takes 600 kB with a large vocabulary.
_SCORED_ROWS_PER_STEP = 128


@dataclass(slots=True)
class Budget:
    """What is left of one step. An image that must run whole can take `tokens` below zero."""

    tokens: int
    may_preempt: bool
    scored_rows: int = _SCORED_ROWS_PER_STEP
    snapshots: int = SNAPSHOTS_PER_STEP


class Chunk(NamedTuple):
    """Some of a sequence's next items, from its first unscheduled one."""

    length: int
    outputs: range
    snapshots: tuple[int, ...]
    scored_rows: int


def next_chunk(sequence: Sequence, budget: Budget, reserved: int) -> Chunk | None:
    """As many items as the budget allows, less `reserved` tokens of it."""
    table = sequence.table
    start = table.scheduled
    end = start + min(table.unscheduled, max(budget.tokens - reserved, 0))
    # After a preemption, positions that are scored already may have to be computed again.
    first_scored = max(start, sequence.unscored.start)
    unscored = range(first_scored, sequence.unscored.stop)
    if len(unscored) > budget.scored_rows:
        end = min(end, first_scored + budget.scored_rows)
    elif unscored:
        # A span's outputs are consecutive, and tokens generated earlier need no logits.
        end = min(end, len(sequence.job.prompt))
    if run := table.run_around(end):
        # An image with bidirectional attention runs whole, even over the budget.
        end = run.start if run.start > start else run.stop
    # The state at a span's end is saved anyway, so a snapshot past the budget ends the span.
    snapshots = snapshots_in(sequence, start, end - 1)
    if len(snapshots) > budget.snapshots:
        end, snapshots = snapshots[budget.snapshots], snapshots[: budget.snapshots]
    if end == start:
        return None
    scored = range(first_scored, min(end, unscored.stop))
    outputs = _outputs(scored, end, samples=end == len(table) and sequence.tokens_left > 0)
    return Chunk(end - start, outputs, tuple(snapshots), len(scored))


def snapshots_in(sequence: Sequence, start: int, end: int) -> list[int]:
    """The snapshot lengths in (start, end]."""
    if not (lengths := sequence.snapshot_lengths):
        return []
    return lengths[bisect_right(lengths, start) : bisect_left(lengths, end + 1)]


def _outputs(scored: range, end: int, *, samples: bool) -> range:
    if not samples:
        return scored
    return range(scored.start if scored else end - 1, end)
