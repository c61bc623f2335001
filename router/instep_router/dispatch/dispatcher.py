"""Sends choices to workers, hands their tokens on, and moves them when a worker is lost."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from instep_core.errors import EngineError, UnavailableError
from instep_core.messages import Cancel, Command, Isolate, Job, Progress, Report, WorkerInfo
from instep_core.prefixes import prefix_hashes
from instep_core.runtime.timers import Countdown
from instep_router.config import MAX_CHOICES, RouterConfig
from instep_router.dispatch.policy import RoutingPolicy
from instep_router.dispatch.worker_handle import (
    CRASHES_BEFORE_RUNNING_ALONE,
    MoveReason,
    PrefixHashes,
    Ticket,
    WorkerHandle,
)
from instep_router.observability.metrics import Metrics
from instep_router.requests.choice import Choice
from instep_router.requests.generation import Generation

# The workers of one machine die together. A job must not be sent from one to the next, and be
# blamed for both, before the news of the second has come.
_SETTLE_SECONDS = 0.25
# Of `replacement_timeout`, while a worker is starting. A large model loads for minutes.
_MAX_WAITS = 5
# Of `max_jobs_per_worker`. A last survivor should not be sent the whole cluster's queue at once.
_MAX_SHARES = 4


class Dispatcher:
    def __init__(
        self,
        config: RouterConfig,
        metrics: Metrics,
        replicas: Mapping[str, WorkerHandle],
        any_starting: Callable[[], bool],
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._replicas = replicas
        self._any_starting = any_starting
        self._chooser = RoutingPolicy(config.routing)
        self._tickets: dict[str, Ticket] = {}
        self.stranded: dict[str, Ticket] = {}
        """Those that wait for a worker."""

    def best_worker(self, job: Job) -> WorkerInfo:
        """A worker with the engine id that the job should get. At least one must be ready."""
        ready = [replica for replica in self._replicas.values() if not replica.draining]
        if len({replica.info.engine_id for replica in ready}) == 1:
            return ready[0].info
        return self._chooser.best(ready, len(job.prompt), self._milestones(job)).info

    def submit(self, generation: Generation, engine_id: str) -> None:
        """The choices of one prompt go to one worker, where they can share its pages."""
        now = asyncio.get_running_loop().time()
        for first in range(0, len(generation.choices), generation.n):
            choices = generation.choices[first : first + generation.n]
            names = self._milestones(choices[0].job)
            tickets = [
                Ticket(generation, c, engine_id, names, now, now) for c in choices if not c.finish
            ]
            self._tickets.update((ticket.choice.job.id, ticket) for ticket in tickets)
            self._place(tickets)

    def stop_jobs(self, generation: Generation) -> None:
        cancels: defaultdict[WorkerHandle, list[Command]] = defaultdict(list)
        for choice in generation.choices:
            if ticket := self._tickets.pop(choice.job.id, None):
                if ticket.replica:
                    cancels[ticket.replica].append(Cancel(choice.job.id))
                self._unplace(ticket)
        for replica, commands in cancels.items():
            replica.send(commands)

    def deliver(self, replica: WorkerHandle, report: Report) -> None:
        now = asyncio.get_running_loop().time()
        if report.listed or report.unlisted:
            self._chooser.update(replica, report.listed, report.unlisted)
        for reply in report.replies:
            if (ticket := replica.tickets.get(reply.id)) and ticket.reserving:
                ticket.reserving = False
                replica.send([self._job_of(ticket)])
        for progress in report.progress:
            if (ticket := replica.tickets.get(progress.id)) is None:
                continue  # It was cancelled, or has moved, while this report was on its way.
            if ticket.prefill is not None:
                self._chooser.end_prefill(replica, ticket)
                if ticket.moved and ticket.choice.started:
                    self._metrics.failover_pause_seconds.observe(now - ticket.heard)
                ticket.moved = None
            ticket.heard = now
            if progress.finish or progress.error:
                self._unplace(ticket)
                if ticket.runs_alone:
                    replica.send([Cancel(progress.id)])  # It ends the reservation.
                if _is_cut_short(ticket.choice, progress):
                    progress = replace(progress, finish=None)
                else:
                    del self._tickets[progress.id]
            ticket.generation.advance(ticket.choice, progress)
            if ticket.choice.finish and self._tickets.pop(progress.id, None):
                self._unplace(ticket)
                replica.send([Cancel(progress.id)])  # Only the router sees stop strings.
            elif ticket.replica is None and progress.id in self._tickets:
                self._place([ticket])

    def evacuate(self, replica: WorkerHandle, reason: MoveReason, *, blame: bool) -> None:
        """Moves all from a worker that is gone. `blame` says that a job may have been the cause."""
        self._chooser.update(replica, (), replica.listed)
        tickets = list(replica.tickets.values())
        suspects = [t for t in tickets if blame and not t.reserving and replica.id not in t.lost_on]
        for ticket in tickets:
            self._unplace(ticket)
            ticket.moved = reason
        for ticket in suspects:
            ticket.lost_on |= {replica.id}
            if (crashes := len(ticket.lost_on)) == CRASHES_BEFORE_RUNNING_ALONE:
                self._metrics.isolated.inc()
            elif crashes > CRASHES_BEFORE_RUNNING_ALONE:
                # Not an error that invites the caller to try again, and crash three more.
                ticket.generation.fail(
                    EngineError(
                        f"This request lost its worker {crashes} times, and was the last "
                        "one's only request, so it may be the cause. See the server's log."
                    )
                )
        if reason != "crash":
            self._place_each(tickets)
        elif tickets:
            for ticket in tickets:
                self._strand(ticket)
            asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self.place_stranded)

    def move_unbegun(self, replica: WorkerHandle) -> None:
        """Takes from a draining worker what it has not begun and another could run."""
        tickets = [
            ticket
            for ticket in replica.tickets.values()
            if ticket.prefill is not None and self._candidates(ticket)
        ]
        if tickets:
            replica.send([Cancel(ticket.choice.job.id) for ticket in tickets])
        for ticket in tickets:
            self._unplace(ticket)
            ticket.moved = "drain"
        self._place_each(tickets)

    def place_stranded(self) -> None:
        self._place_each(list(self.stranded.values()))

    def _milestones(self, job: Job) -> PrefixHashes:
        if not self._chooser.reads_caches or len(self._replicas) == 1:
            return ()
        return prefix_hashes(job.prompt, job.images, job.cache_salt)

    def _candidates(self, ticket: Ticket) -> list[WorkerHandle]:
        """The workers that would give the same bits, and have room."""
        job = ticket.choice.job
        length = len(job.prompt) + job.sampling.max_tokens
        most = _MAX_SHARES * max(self._config.max_jobs_per_worker, MAX_CHOICES)
        able = [
            replica
            for replica in self._replicas.values()
            if replica.info.engine_id == ticket.engine_id
            and min(length, _length(ticket.choice) + 1) <= replica.info.max_context
            and len(replica.tickets) < most
            and not (replica.draining or replica.overdue)
        ]
        # A cache that is sized from free memory limits the context, and a little differently each
        # time. Few answers get that far, so a shorter context is better than a wait.
        able = [r for r in able if length <= r.info.max_context] or able
        free = [r for r in able if not (r.reservations or r.load.reservations)]
        if ticket.runs_alone and 2 * (len(free) - 1) < len(able):
            # Half of the workers stay free for everyone else.
            return [r for r in able if r.reservations or r.load.reservations] or able
        return free or able

    def _place_each(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            if not ticket.generation.ended:
                self._place([ticket])

    def _place(self, tickets: Sequence[Ticket]) -> None:
        """Takes choices of one prompt, which are either all new or only one."""
        if not tickets:
            return
        if not (candidates := self._candidates(tickets[0])):
            for ticket in tickets:
                self._strand(ticket)
            return
        replica = self._chooser.best(candidates, _length(tickets[0].choice), tickets[0].milestones)
        commands: list[Command] = []
        for ticket in tickets:
            choice = ticket.choice
            self._unplace(ticket)
            ticket.replica = replica
            replica.tickets[choice.job.id] = ticket
            self._chooser.begin_prefill(replica, ticket, _length(choice))
            ticket.generation.placed(choice, replica.id)
            if ticket.moved:
                self._metrics.failovers.labels(ticket.moved).inc()
            ticket.reserving = ticket.runs_alone
            replica.reservations += ticket.reserving
            commands.append(Isolate(choice.job.id) if ticket.reserving else self._job_of(ticket))
        replica.send(commands)

    def _job_of(self, ticket: Ticket) -> Job:
        job = ticket.choice.remaining_job()
        if not ticket.moved:
            return job
        return replace(job, age=asyncio.get_running_loop().time() - ticket.admitted)

    def _unplace(self, ticket: Ticket) -> None:
        job_id = ticket.choice.job.id
        if replica := ticket.replica:
            self._chooser.end_prefill(replica, ticket)
            replica.reservations -= ticket.runs_alone
            del replica.tickets[job_id]
            if not replica.tickets:
                replica.emptied.set()
        elif ticket.deadline:
            ticket.deadline.cancel()
            del self.stranded[job_id]
        ticket.replica = ticket.deadline = None

    def _strand(self, ticket: Ticket) -> None:
        if not (ticket.deadline or ticket.generation.ended):
            self.stranded[ticket.choice.job.id] = ticket
            self._wait_or_fail(ticket, 0)

    def _wait_or_fail(self, ticket: Ticket, waits: int) -> None:
        seconds = self._config.replacement_timeout
        if not waits or (waits < _MAX_WAITS and self._any_starting()):
            ticket.deadline = Countdown(seconds, self._wait_or_fail, ticket, waits + 1)
            return
        ticket.generation.fail(
            UnavailableError(
                f"No worker with the fingerprint {ticket.generation.fingerprint} and a long enough "
                f"context could take this request within {waits * seconds:g} seconds. Try again."
            )
        )


def _is_cut_short(choice: Choice, progress: Progress) -> bool:
    """Whether the worker's context ended before the answer would have."""
    tokens = len(choice.tokens) + len(progress.tokens)
    return progress.finish == "length" and tokens < choice.job.sampling.max_tokens


def _length(choice: Choice) -> int:
    return len(choice.job.prompt) + len(choice.tokens)
