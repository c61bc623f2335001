"""Sends jobs to workers, passes their tokens on, and moves them when a worker is lost."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from instep_core.errors import UnavailableError
from instep_core.messages import AdapterContent, Cancel, Command, Job, Progress, Report, WorkerInfo
from instep_core.prefixes import cache_scope, prefix_hashes
from instep_core.runtime.timers import Countdown
from instep_router.config import MAX_CHOICES, RouterConfig
from instep_router.dispatch.admission import Admission
from instep_router.dispatch.handoff import Handoffs
from instep_router.dispatch.isolation import CrashIsolation
from instep_router.dispatch.policy import RoutingPolicy
from instep_router.dispatch.worker_handle import MoveReason, PrefixHashes, Ticket, WorkerHandle
from instep_router.observability.metrics import Metrics
from instep_router.requests.generation import Generation

# The workers of one machine die together. Waiting this long after a crash keeps a job from being
# sent to the next of them, and blamed for both.
_SETTLE_SECONDS = 0.25
# While a worker is starting, a job waits this many times `replacement_timeout`. A large model
# loads for minutes.
_MAX_WAITS = 5
# A worker is sent at most this many times `max_jobs_per_worker`, so that a last survivor does not
# get the whole cluster's queue at once.
_MAX_OVERCOMMIT = 4


class Dispatcher:
    """Owns every unfinished job: which worker has it, and failover when that worker is lost.

    It drives each `Generation`, which never calls back. So whatever ends one calls `stop` next.
    """

    def __init__(
        self,
        config: RouterConfig,
        metrics: Metrics,
        admission: Admission,
        workers: Mapping[str, WorkerHandle],
        any_starting: Callable[[], bool],
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._admission = admission
        self._workers = workers
        self._any_starting = any_starting
        self._isolation = CrashIsolation(metrics)
        self._tickets: dict[Generation, list[Ticket]] = {}
        self.policy = RoutingPolicy(config.routing)
        self._handoffs = Handoffs(config, metrics, self.policy, workers)
        self.stranded: dict[str, Ticket] = {}
        """The jobs that wait for a worker, by id."""
        self.adapter_content: Callable[[str], AdapterContent] = AdapterContent
        """Answers a worker that wants the adapter with this digest."""

    @property
    def idle(self) -> bool:
        return not (self._tickets or self.stranded or self._isolation.granted)

    def choose_engine(self, job: Job) -> WorkerInfo:
        """Any ready worker with the engine id that the job should get. `submit` routes it."""
        ready = [worker for worker in self._workers.values() if worker.admitting]
        if len({worker.info.engine_id for worker in ready}) == 1:
            return ready[0].info
        match = self.policy.directory.match(self._prefix_hashes(job))
        return self.policy.best(ready, len(job.prompt), match, job.adapter).info

    def submit(self, generation: Generation, engine_id: str) -> None:
        """The choices of one prompt go to one worker, where they can share its pages."""
        now = asyncio.get_running_loop().time()
        self._tickets[generation] = []
        for first in range(0, len(generation.choices), generation.n):
            choices = generation.choices[first : first + generation.n]
            hashes = self._prefix_hashes(choices[0].job)
            if tickets := [
                Ticket(generation, c, engine_id, hashes, now, now) for c in choices if not c.finish
            ]:
                self._tickets[generation] += tickets
                self._place(tickets)
        if generation.ended:
            self.stop(generation)

    def stop(self, generation: Generation) -> None:
        """Cancels the jobs of a generation that has ended. A second call does nothing."""
        if (tickets := self._tickets.pop(generation, None)) is not None:
            self._withdraw(tickets)
            self._admission.end(generation.jobs)

    def fail(self, generation: Generation, error: Exception) -> None:
        generation.fail(error)
        self.stop(generation)

    def deliver(self, worker: WorkerHandle, report: Report) -> None:
        """Passes a worker's report on to the generations that it concerns."""
        now = asyncio.get_running_loop().time()
        if report.listed or report.unlisted:
            self.policy.directory.update(worker, "device", report.listed, report.unlisted)
        for events in report.tiers:
            self.policy.directory.update(worker, events.tier, events.listed, events.unlisted)
        if report.wanted:
            worker.send([self.adapter_content(digest) for digest in report.wanted])
        if report.replies:
            for granted in self._isolation.grant(worker, (ack.id for ack in report.replies)):
                worker.send([granted.remaining_job()])
        for progress in report.progress:
            # A job may have been cancelled or moved while the report was on its way.
            if ticket := worker.tickets.get(progress.id):
                self._advance(worker, ticket, progress, now)
            elif prefill := worker.prefills.get(progress.id):
                self._handoffs.advance(prefill, progress)

    def evacuate(self, worker: WorkerHandle, reason: MoveReason, *, blame: bool) -> None:
        """Moves every job off a lost worker. `blame` says that one may have been the cause."""
        self.policy.directory.forget(worker)
        self._handoffs.lose(worker, blame=blame)
        tickets = list(worker.tickets.values())
        culprits = self._isolation.blame(worker) if blame else []
        for ticket in tickets:
            self._isolation.end(ticket)
            self._unplace(ticket)
            ticket.moved = reason
        for ticket, error in culprits:
            self.fail(ticket.generation, error)
        if reason != "crash":
            self._place_each(tickets)
        elif tickets:
            for ticket in tickets:
                self._strand(ticket)
            asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self.place_stranded)

    def move_unstarted(self, worker: WorkerHandle) -> None:
        """Takes from a draining worker the jobs that it has not begun and another could run."""
        tickets = [t for t in worker.tickets.values() if t.claim and self._able(t)]
        self._withdraw(tickets)
        for ticket in tickets:
            ticket.moved = "drain"
        self._place_each(tickets)

    def suspend(self, worker: WorkerHandle) -> bool:
        """Stops a draining worker's jobs, if another could go on from their pages.

        They stay on its books, so that the tokens that are on their way still count.
        """
        tickets = worker.tickets.values()
        if not any(other.can_fetch_from(worker) for t in tickets for other in self._able(t)):
            return False
        worker.send([self._cancellation(ticket) for ticket in tickets])
        return True

    def hand_over(self, worker: WorkerHandle) -> None:
        """Moves the jobs that `suspend` stopped, once their last tokens have arrived."""
        for ticket in list(worker.tickets.values()):
            left = None if ticket.claim else worker
            self._unplace(ticket)
            ticket.moved = "drain"
            self._place([ticket], left)

    def place_stranded(self) -> None:
        self._place_each(list(self.stranded.values()))

    def _advance(
        self, worker: WorkerHandle, ticket: Ticket, progress: Progress, now: float
    ) -> None:
        generation, choice = ticket.generation, ticket.choice
        if ticket.claim:
            self._handoffs.end(ticket)
            if ticket.moved and choice.started:
                self._metrics.failover_pause_seconds.observe(now - ticket.last_progress)
            ticket.moved = None
        ticket.last_progress = now
        if progress.finish or progress.error:
            if release := self._isolation.end(ticket):
                worker.send([release])
            self._unplace(ticket)
            tokens = len(choice.tokens) + len(progress.tokens)
            if progress.finish == "length" and tokens < choice.job.sampling.max_tokens:
                # This worker's context ended before the answer did, so it goes on elsewhere.
                progress = replace(progress, finish=None)

        for ended in generation.advance(choice, progress):
            self.stop(ended)
        if choice.finish:
            self._withdraw([ticket])  # Only the router sees stop strings.
        elif ticket.worker is None:
            self._place_each([ticket])

    def _prefix_hashes(self, job: Job) -> PrefixHashes:
        if len(self._workers) == 1 or job.pack:
            return ()
        return prefix_hashes(job.prompt, job.images, cache_scope(job.cache_salt, job.adapter))

    def _able(self, ticket: Ticket) -> list[WorkerHandle]:
        """The workers that would give the same bits, and have room."""
        max_jobs = _MAX_OVERCOMMIT * max(self._config.max_jobs_per_worker, MAX_CHOICES)
        able = [
            w
            for w in self._workers.values()
            if w.admitting and w.can_run(ticket) and len(w.tickets) < max_jobs
        ]
        # A cache that is sized from free memory limits the context, and a little differently each
        # time. Few answers get that far, so a shorter context is better than a wait.
        return [w for w in able if ticket.max_length <= w.info.max_context] or able

    def _place_each(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            if not ticket.generation.ended:
                self._place([ticket])

    def _place(self, tickets: Sequence[Ticket], left: WorkerHandle | None = None) -> None:
        """Routes the new choices of one prompt, or one job that moves, to one worker.

        `left` is a draining worker that has all of the job's pages.
        """
        first = tickets[0]
        if not (candidates := self._isolation.preferred(first, self._able(first))):
            for ticket in tickets:
                self._strand(ticket)
            return
        for ticket in tickets:
            self._unplace(ticket)
        match = self.policy.directory.match(first.prefix_hashes)
        worker = self.policy.best(candidates, first.length, match, first.choice.job.adapter)
        self._handoffs.begin(tickets, worker, match, left)
        commands: list[Command] = []
        for ticket in tickets:
            ticket.worker = worker
            worker.tickets[ticket.choice.job.id] = ticket
            ticket.generation.placed(ticket.choice, worker.id)
            if ticket.moved:
                self._metrics.failovers.labels(ticket.moved).inc()
            commands.append(self._isolation.begin(ticket) or ticket.remaining_job())
        worker.send(commands)

    def _withdraw(self, tickets: Iterable[Ticket]) -> None:
        """Unplaces the jobs, and tells the workers that still have them."""
        commands: defaultdict[WorkerHandle, list[Command]] = defaultdict(list)
        for ticket in tickets:
            if worker := ticket.worker:
                commands[worker].append(self._cancellation(ticket))
            self._unplace(ticket)
        for worker, batch in commands.items():
            worker.send(batch)

    def _cancellation(self, ticket: Ticket) -> Command:
        return self._isolation.end(ticket) or Cancel(ticket.choice.job.id)

    def _unplace(self, ticket: Ticket) -> None:
        """Takes the job off its worker's books, or out of `stranded`."""
        job_id = ticket.choice.job.id
        if worker := ticket.worker:
            self._handoffs.end(ticket)
            del worker.tickets[job_id]
            worker.freed.set()
        elif ticket.deadline:
            ticket.deadline.cancel()
            del self.stranded[job_id]
        ticket.worker = ticket.deadline = None

    def _strand(self, ticket: Ticket) -> None:
        if not (ticket.deadline or ticket.generation.ended):
            self.stranded[ticket.choice.job.id] = ticket
            self._wait_or_fail(ticket, 0)

    def _wait_or_fail(self, ticket: Ticket, waits: int) -> None:
        seconds = self._config.replacement_timeout
        if not waits or (waits < _MAX_WAITS and self._any_starting()):
            ticket.deadline = Countdown(seconds, self._wait_or_fail, ticket, waits + 1)
            return
        error = UnavailableError(
            f"No worker with the fingerprint {ticket.generation.fingerprint} and a long enough "
            f"context could take this request within {waits * seconds:g} seconds. Try again."
        )
        self.fail(ticket.generation, error)
