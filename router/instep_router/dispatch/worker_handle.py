"""A router's view of one worker, and of the choices that it has sent there."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from instep_core.messages import Ack, Command, Load, WorkerInfo
from instep_core.runtime.timers import Countdown
from instep_router.dispatch.link import WorkerLink, WorkerLostError
from instep_router.requests.choice import Choice
from instep_router.requests.generation import Generation

MoveReason = Literal["crash", "stall", "drain"]
PrefixHashes = Sequence[tuple[int, int]]
"""The length and the name of some prefixes of a prompt, shortest first."""

CRASHES_BEFORE_RUNNING_ALONE = 2


@dataclass(slots=True, eq=False)
class Ticket:
    """One unfinished choice. It is on one worker, or waits for one."""

    generation: Generation
    choice: Choice
    engine_id: str
    """Only workers with this one may run it."""
    milestones: PrefixHashes
    admitted: float
    heard: float
    """When it last made progress."""
    replica: "WorkerHandle | None" = None
    lost_on: frozenset[str] = frozenset()
    """The workers that died or stalled with it. One that is lost twice had not died."""
    reserving: bool = False
    """It waits to have its worker to itself, which has not seen the job yet."""
    moved: MoveReason | None = None
    """Why it left its last worker, until it makes progress on another."""
    prefill: int | None = None
    """The tokens that its worker must compute before its next one, until that has come."""
    deadline: Countdown | None = None
    """Set while it has no worker."""

    @property
    def runs_alone(self) -> bool:
        return len(self.lost_on) >= CRASHES_BEFORE_RUNNING_ALONE


class WorkerHandle:
    def __init__(self, id: str, info: WorkerInfo, link: WorkerLink) -> None:
        self.id = id
        self.info = info
        self.link = link
        self.load = Load()
        self.other_jobs = 0
        self.other_charge = 0
        self.counted = False
        """Whether this router's metrics show it."""
        self.draining = False
        self.silent_ticks = 0
        self.overdue = False
        """It is halfway to being given up, so a job sent now might be blamed for its loss."""
        self.tickets: dict[str, Ticket] = {}
        self.emptied = asyncio.Event()
        """Set whenever its last ticket has gone."""
        self.questions: dict[str, asyncio.Future[Ack | None]] = {}
        self.listed: set[int] = set()
        self.prefill = 0
        """The sum over its tickets, as `reservations` is a count of them."""
        self.reservations = 0
        self.last_chosen = 0

    def send(self, commands: Sequence[Command]) -> None:
        # The reader learns of the loss too, and moves every job that was assigned here.
        with contextlib.suppress(WorkerLostError):
            self.link.send(commands)

    def settle(self, question_id: str, reply: Ack | None) -> None:
        """None means that the worker is gone, and its cache with it."""
        waiting = self.questions.pop(question_id, None)
        if waiting and not waiting.done():
            waiting.set_result(reply)
