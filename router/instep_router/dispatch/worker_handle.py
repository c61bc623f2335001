"""A router's view of one worker, and of the choices that it has sent there."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from instep_core.messages import Ack, Command, Load, WorkerInfo
from instep_core.runtime.timers import Countdown
from instep_router.dispatch.link import WorkerLink, WorkerLostError
from instep_router.requests.choice import ChoiceState
from instep_router.requests.generation import Generation

MoveReason = Literal["crash", "stall", "drain"]
PrefixHashes = Sequence[tuple[int, int]]
"""The length and the hash of some prefixes of a prompt, shortest first."""


@dataclass(slots=True, eq=False)
class Ticket:
    """The dispatcher's record of one unfinished job, which is on a worker or waits for one."""

    generation: Generation
    choice: ChoiceState
    engine_id: str
    """Only workers with this engine id give the same bits."""
    prefix_hashes: PrefixHashes
    admitted: float
    last_progress: float
    worker: "WorkerHandle | None" = None
    lost_on: frozenset[str] = frozenset()
    """The workers that died or stalled with it, for `CrashIsolation`."""
    moved: MoveReason | None = None
    """Why it left its last worker, until it makes progress on another."""
    prefill: int | None = None
    """The uncached tokens that its worker must compute first. None once it has made progress."""
    deadline: Countdown | None = None
    """Set while it has no worker."""

    @property
    def length(self) -> int:
        """Of the prompt and the answer so far."""
        return len(self.choice.job.prompt) + len(self.choice.tokens)

    @property
    def max_length(self) -> int:
        return len(self.choice.job.prompt) + self.choice.job.sampling.max_tokens


class WorkerHandle:
    """One linked worker: its last reported load, its liveness and this router's jobs on it."""

    def __init__(self, id: str, info: WorkerInfo, link: WorkerLink) -> None:
        self.id = id
        self.info = info
        self.link = link
        self.load = Load()
        self.other_jobs = 0
        self.other_charge = 0
        """Like `other_jobs`, what other routers have sent it."""
        self.counted = False
        """Whether this router's metrics show it."""
        self.draining = False
        self.silent_ticks = 0
        self.overdue = False
        """It is halfway to being given up, so a job sent now might be blamed for its loss."""
        self.tickets: dict[str, Ticket] = {}
        self.emptied = asyncio.Event()
        """Set whenever its last ticket has gone."""
        self.queries: dict[str, asyncio.Future[Ack | None]] = {}
        self.cached_prefixes: set[int] = set()
        """The prefix hashes that its KV events have announced."""
        self.prefill = 0
        """The sum of its tickets' `prefill`."""
        self.last_chosen = 0

    def can_run(self, ticket: Ticket) -> bool:
        """Whether it takes jobs, would give the same bits, and has room for one more token."""
        return (
            self.info.engine_id == ticket.engine_id
            and min(ticket.max_length, ticket.length + 1) <= self.info.max_context
            and not (self.draining or self.overdue)
        )

    def send(self, commands: Sequence[Command]) -> None:
        # The pool's reader task learns of the loss too, and moves every job that was assigned here.
        with contextlib.suppress(WorkerLostError):
            self.link.send(commands)

    def resolve_query(self, query_id: str, ack: Ack | None) -> None:
        """None means that the worker is gone, and its cache with it."""
        waiting = self.queries.pop(query_id, None)
        if waiting and not waiting.done():
            waiting.set_result(ack)
