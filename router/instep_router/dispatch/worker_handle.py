"""A router's view of one worker, and of the choices that it has sent there."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from instep_core.kv_messages import Peer
from instep_core.messages import Ack, Command, Job, Load, WorkerInfo
from instep_core.runtime.timers import Countdown
from instep_core.tenants import Holding
from instep_router.dispatch.link import WorkerLink, WorkerLostError
from instep_router.requests.choice import ChoiceState
from instep_router.requests.generation import Generation

MoveReason = Literal["crash", "stall", "drain"]
PrefixHashes = Sequence[tuple[int, int]]
"""The length and the hash of some prefixes of a prompt, shortest first."""


@dataclass(frozen=True, slots=True)
class Claim:
    """A prompt that a worker has been sent and has not finished, as routing counts it."""

    worker: "WorkerHandle"
    tokens: int
    """Those that the worker must compute."""
    prefix_hashes: PrefixHashes
    fetching: bool
    """Whether pages come from a peer."""


@dataclass(slots=True, eq=False)
class Prefill:
    """A prefill worker's job: to compute the pages of a prompt whose choices run elsewhere."""

    id: str
    claim: Claim
    tickets: set["Ticket"]
    """The choices that wait for it."""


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
    claim: Claim | None = None
    """Set from when it is sent to a worker until it makes progress there, like the next three."""
    peer: Peer | None = None
    prefill: Prefill | None = None
    sources: tuple["WorkerHandle", ...] = ()
    """The workers that it, or its prefill, takes pages from."""
    lost_a_prefiller: bool = False
    deadline: Countdown | None = None
    """Set while it has no worker."""

    @property
    def length(self) -> int:
        """Of the prompt and the answer so far."""
        return len(self.choice.job.prompt) + len(self.choice.tokens)

    @property
    def max_length(self) -> int:
        """Of its longest sequence."""
        job = self.choice.job
        return max(job.pack.lengths) if job.pack else len(job.prompt) + job.sampling.max_tokens

    def remaining_job(self) -> Job:
        job = self.choice.remaining_job()
        if self.moved:
            job = replace(job, age=asyncio.get_running_loop().time() - self.admitted)
        return replace(job, peer=self.peer) if self.peer else job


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
        self.other_holdings: Sequence[Holding] = ()
        self.counted = False
        """Whether this router's metrics show it."""
        self.draining = False
        self.closing = False
        """Its drain is over, and it stays only while others fetch its pages."""
        self.silent_ticks = 0
        self.overdue = False
        """It is halfway to being given up, so a job sent now might be blamed for its loss."""
        self.tickets: dict[str, Ticket] = {}
        self.prefills: dict[str, Prefill] = {}
        self.borrowers: set[Ticket] = set()
        """The jobs on other workers that are taking pages from it."""
        self.freed = asyncio.Event()
        """Set whenever one of those three has lost a member."""
        self.queries: dict[str, asyncio.Future[Ack | None]] = {}
        self.prefill = 0
        """The sum of its claims' tokens."""
        self.last_chosen = 0

    @property
    def admitting(self) -> bool:
        """Whether new requests may be answered by it."""
        return not (self.draining or self.info.prefill_only)

    @property
    def lends(self) -> bool:
        """Whether new jobs may be told to fetch from it."""
        return not (self.closing or self.overdue)

    def can_fetch_from(self, other: "WorkerHandle") -> bool:
        return (
            other is not self
            and other.info.engine_id == self.info.engine_id
            and other.info.block_scope == self.info.block_scope
            and any(traffic.source == "peer" for traffic in self.load.sources)
        )

    def can_run(self, ticket: Ticket) -> bool:
        """Whether it takes jobs, would give the same bits, and has room for one more token."""
        return (
            self.info.engine_id == ticket.engine_id
            and min(ticket.max_length, ticket.length + 1) <= self.info.max_context
            and not (self.draining or self.overdue)
        )

    def has_adapter(self, digest: str) -> bool:
        """Whether it holds the adapter, or is getting it for a job of ours."""
        return digest in self.load.adapters or any(
            ticket.choice.job.adapter == digest for ticket in self.tickets.values()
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
