"""Batches a worker's output for one router into reports."""

import math
from collections.abc import Iterable, Mapping
from itertools import chain

from instep_core.kv_messages import Tier
from instep_core.messages import Ack, Progress
from instep_core.tenants import Holdings

# A report costs Ray and the router about 2 ms of the cores that the kernels need, so tokens of
# short steps travel together. First tokens and endings never wait.
JOIN_SECONDS = 0.05
BRIEF_JOIN_SECONDS = 0.005
"""Where a report skips Ray, or finds a core to spare, and only holds up the engine's Python."""
LOAD_SECONDS = 0.25
"""Between reports to a router that has no tokens coming."""

Listing = tuple[Tier | None, int]
"""A prefix hash, and the tier that has it. None is the device."""


class ReportBuffer:
    """One link's unsent progress, acks and KV events, and when they are due."""

    def __init__(self, now: float, listed: Iterable[Listing]) -> None:
        self.due = now
        """When the next report should leave."""
        self.last_taken = now
        self.unread = 0
        """Entries of progress, and replies."""
        self.jobs = 0
        """How many jobs this link owns. `charge` is the sum of their `Job.charge`."""
        self.charge = 0
        self.holdings = Holdings()
        self._progress: dict[str, list[Progress]] = {}
        self._replies: list[Ack] = []
        self._wanted: dict[str, None] = {}
        self._changes = dict.fromkeys(listed, True)

    def add_progress(self, progress: Progress, join_seconds: float) -> None:
        self._progress.setdefault(progress.id, []).append(progress)
        self.unread += 1
        self.due_within(
            0.0 if progress.started or progress.finish or progress.error else join_seconds
        )

    def add_reply(self, reply: Ack) -> None:
        self._replies.append(reply)
        self.unread += 1
        self.due_within(0.0)

    def add_wanted(self, adapter: str) -> None:
        self._wanted[adapter] = None
        self.due_within(0.0)

    def take_wanted(self) -> tuple[str, ...]:
        wanted, self._wanted = self._wanted, {}
        return tuple(wanted)

    def add_changes(self, changes: Mapping[Listing, bool]) -> None:
        # Opposite changes cancel, so there are never more than two caches' worth.
        for name, listed in changes.items():
            if self._changes.pop(name, None) is None:
                self._changes[name] = listed

    def due_within(self, seconds: float) -> None:
        """The next report leaves at most this long after the last."""
        self.due = min(self.due, self.last_taken + seconds)

    def take(self, now: float) -> tuple[tuple[Progress, ...], tuple[Ack, ...], dict[Listing, bool]]:
        progress = tuple(chain.from_iterable(map(_joined, self._progress.values())))
        taken = progress, tuple(self._replies), self._changes
        self._progress, self._replies, self._changes = {}, [], {}
        self.due, self.last_taken, self.unread = math.inf, now, 0
        return taken


def _joined(steps: list[Progress]) -> list[Progress]:
    """Steps with drafts stay apart: a stop string may end the answer before some of them."""
    if len(steps) == 1 or any(p.error or p.accepted_drafts or p.rejected_drafts for p in steps):
        return steps
    return [
        Progress(
            id=steps[0].id,
            position=steps[0].position,
            tokens=tuple([token for step in steps for token in step.tokens]),
            scores=tuple([score for step in steps for score in step.scores]),
            started=steps[0].started,
            finish=steps[-1].finish,
        )
    ]
