"""The workers that a router knows, which choices run on each, and what happens when one is lost."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from instep_core.errors import OverloadedError, UnavailableError
from instep_core.messages import (
    Cancel,
    Command,
    Job,
    Load,
    Probe,
    Reply,
    Report,
    ResetCache,
    WorkerInfo,
)
from instep_router.choice import Choice
from instep_router.config import RouterConfig
from instep_router.events import WorkerStatus
from instep_router.generation import Generation
from instep_router.link import WorkerLink, WorkerLostError
from instep_router.metrics import Metrics
from instep_router.routing import WorkEstimate, prefix_keys

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Ticket:
    generation: Generation
    choice: Choice
    attempts: int = 0


class _Replica:
    def __init__(self, id: str, info: WorkerInfo, link: WorkerLink) -> None:
        self.id = id
        self.info = info
        self.link = link
        self.load = Load()
        self.estimate = WorkEstimate(info.cache_tokens)
        self.tickets: dict[str, _Ticket] = {}
        self.questions: dict[str, asyncio.Future[Reply | None]] = {}

    def can_run(self, ticket: _Ticket) -> bool:
        job = ticket.choice.job
        return (
            self.info.fingerprint == ticket.generation.fingerprint
            and len(job.prompt) + job.sampling.max_tokens <= self.info.max_context
        )

    def send(self, commands: Sequence[Command]) -> None:
        # The reader learns of the loss too, and moves every job that was assigned here.
        with contextlib.suppress(WorkerLostError):
            self.link.send(commands)

    def settle(self, question_id: str, reply: Reply | None) -> None:
        """None means that the worker is gone, and its cache with it."""
        waiting = self.questions.pop(question_id, None)
        if waiting and not waiting.done():
            waiting.set_result(reply)

    def forget(self, job_id: str) -> bool:
        self.estimate.end_prefill(job_id)
        return self.tickets.pop(job_id, None) is not None


class WorkerPool:
    def __init__(self, config: RouterConfig, metrics: Metrics, changed: asyncio.Event) -> None:
        """`changed` is pulsed whenever a worker comes or goes."""
        self._config = config
        self._metrics = metrics
        self._changed = changed
        self._ready: dict[str, _Replica] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._unready: dict[str, WorkerStatus] = {}
        self._stranded: dict[str, tuple[_Ticket, asyncio.TimerHandle]] = {}
        metrics.watch(self.statuses, lambda: len(self._stranded))

    def ready(self) -> list[WorkerInfo]:
        return [replica.info for replica in self._ready.values()]

    def statuses(self) -> list[WorkerStatus]:
        ready = (WorkerStatus(r.id, "ready", r.info, r.load) for r in self._ready.values())
        return sorted((*ready, *self._unready.values()), key=lambda status: status.id)

    def expect(self, worker_id: str) -> None:
        self.detach(worker_id)
        self._unready[worker_id] = WorkerStatus(worker_id, "starting", None, Load())

    def attach(self, worker_id: str, info: WorkerInfo, link: WorkerLink) -> None:
        self.detach(worker_id)
        replica = self._ready[worker_id] = _Replica(worker_id, info, link)
        self._readers[worker_id] = asyncio.create_task(self._read(replica))
        for job_id, (ticket, timer) in list(self._stranded.items()):
            if self._place([ticket]):
                timer.cancel()
                del self._stranded[job_id]
        self._announce()

    def detach(self, worker_id: str) -> None:
        self._unready.pop(worker_id, None)
        replica = self._ready.pop(worker_id, None)
        if replica is None:
            return
        self._readers.pop(worker_id).cancel()
        for question_id in list(replica.questions):
            replica.settle(question_id, None)
        if replica.tickets:
            # A worker that is detached while alive should not go on computing for nobody.
            replica.send([Cancel(job_id) for job_id in replica.tickets])
        tickets = list(replica.tickets.values())
        for ticket in tickets:
            if ticket.attempts >= self._config.max_attempts:
                ticket.generation.fail(
                    UnavailableError(
                        f"This request lost its worker {ticket.attempts} times, which is the "
                        "limit. Try again; if it keeps happening, see the server's log."
                    )
                )
        for ticket in tickets:
            if not ticket.generation.ended and not self._place([ticket]):
                self._strand(ticket)
        self._announce()

    def best_for(self, job: Job) -> WorkerInfo:
        return _cheapest(list(self._ready.values()), len(job.prompt), prefix_keys(job)).info

    async def ask_all(self, question: ResetCache | Probe) -> list[Reply]:
        """The replies of the ready workers, leaving out any that is lost meanwhile."""
        replicas = list(self._ready.values())
        limit = self._config.max_jobs_per_worker
        if any(len(replica.questions) >= limit for replica in replicas):
            raise OverloadedError(
                f"{limit} calls about the cache await a worker, which is the limit. "
                "Try again shortly."
            )
        waiting = []
        for replica in replicas:
            replica.questions[question.id] = asyncio.get_running_loop().create_future()
            waiting.append(replica.questions[question.id])
            if isinstance(question, ResetCache):
                replica.estimate.forget_cache()
            replica.send([question])
        try:
            async with asyncio.timeout(self._config.command_timeout):
                return [reply for reply in await asyncio.gather(*waiting) if reply]
        except TimeoutError:
            raise UnavailableError(
                f"A worker did not answer within {self._config.command_timeout:g} seconds. "
                "Try again."
            ) from None
        finally:
            for replica in replicas:
                replica.questions.pop(question.id, None)

    def submit(self, generation: Generation) -> None:
        """The choices of one prompt go to one worker, where they can share its pages."""
        tickets = [_Ticket(generation, choice) for choice in generation.choices]
        for first in range(0, len(tickets), generation.n):
            if not self._place(tickets[first : first + generation.n]):
                generation.fail(UnavailableError("No ready worker fits this request. Try again."))
                return

    def stop_jobs(self, generation: Generation) -> None:
        cancels: defaultdict[_Replica, list[Command]] = defaultdict(list)
        for choice in generation.choices:
            job_id = choice.job.id
            if stranded := self._stranded.pop(job_id, None):
                stranded[1].cancel()
            for replica in self._ready.values():
                if replica.forget(job_id):
                    cancels[replica].append(Cancel(job_id))
        for replica, commands in cancels.items():
            replica.send(commands)

    async def close(self) -> None:
        readers = list(self._readers.values())
        for worker_id in list(self._ready):
            self.detach(worker_id)
        await asyncio.gather(*readers, return_exceptions=True)

    def _place(self, tickets: Sequence[_Ticket]) -> bool:
        """Sends choices of one prompt to the best worker that would give the same bits."""
        candidates = [replica for replica in self._ready.values() if replica.can_run(tickets[0])]
        if not candidates:
            return False
        prompt = tickets[0].choice.job.prompt
        keys = prefix_keys(tickets[0].choice.job)
        replica = _cheapest(candidates, len(prompt), keys)
        for ticket in tickets:
            if ticket.attempts:
                self._metrics.failovers.inc()
            ticket.attempts += 1
            replica.tickets[ticket.choice.job.id] = ticket
            replica.estimate.add(ticket.choice.job.id, len(prompt), keys)
        replica.send([ticket.choice.remaining_job() for ticket in tickets])
        return True

    def _strand(self, ticket: _Ticket) -> None:
        seconds = self._config.replacement_timeout
        error = UnavailableError(
            f"This request lost its worker, and none with the fingerprint "
            f"{ticket.generation.fingerprint} was ready within {seconds:g} seconds. Try again."
        )
        timer = asyncio.get_running_loop().call_later(seconds, ticket.generation.fail, error)
        self._stranded[ticket.choice.job.id] = (ticket, timer)

    async def _read(self, replica: _Replica) -> None:
        try:
            while True:
                self._deliver(replica, await replica.link.receive())
        except WorkerLostError as error:
            logger.warning("Lost worker %s: %s", replica.id, error)
        except Exception:
            logger.exception("The link to worker %s failed", replica.id)
        if self._ready.get(replica.id) is replica:
            self.detach(replica.id)
            self._unready[replica.id] = WorkerStatus(replica.id, "lost", replica.info, Load())

    def _deliver(self, replica: _Replica, report: Report) -> None:
        self._metrics.observe_load(replica.load, report.load)
        replica.load = report.load
        for reply in report.replies:
            replica.settle(reply.id, reply)
        for progress in report.progress:
            ticket = replica.tickets.get(progress.id)
            if ticket is None:
                continue  # It was cancelled while this report was on its way.
            if progress.finish or progress.error:
                replica.forget(progress.id)
            elif progress.started:
                replica.estimate.end_prefill(progress.id)
            ticket.generation.advance(ticket.choice, progress)
            if ticket.choice.finish and replica.forget(progress.id):
                replica.send([Cancel(progress.id)])  # Only the router sees stop strings.

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


def _cheapest(replicas: Sequence[_Replica], prompt_length: int, keys: Sequence[int]) -> _Replica:
    return min(replicas, key=lambda r: r.estimate.cost(prompt_length, keys, len(r.tickets)))
