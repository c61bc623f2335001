"""Crash isolation: finds the request that kills workers, before it has killed them all.

A job that was on two workers when they were lost next runs alone:

1. The router sends `Isolate` in place of the job. The worker finishes the jobs that it has, holds
   back later ones, and answers with an `Ack`.
2. The router sends the job.
3. When the job ends or is withdrawn, the router sends `Release`, and the worker goes on.

A worker that is lost between 2 and 3 had no other job, so the request fails.
"""

from collections.abc import Iterable

from instep_core.errors import EngineError
from instep_core.messages import Isolate, Release
from instep_router.dispatch.worker_handle import Ticket, WorkerHandle
from instep_router.observability.metrics import Metrics

_CRASHES_BEFORE_ISOLATION = 2


class CrashIsolation:
    """The router's side of that protocol. It returns the commands, which the dispatcher sends."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.granted: dict[Ticket, bool] = {}
        """Each job that has asked for a worker to itself, and whether that worker has agreed."""

    def blame(self, worker: WorkerHandle) -> list[tuple[Ticket, EngineError]]:
        """Counts a lost worker against the jobs that it had. Returns those that must now fail."""
        culprits = []
        for ticket in worker.tickets.values():
            was_sent = self.granted.get(ticket, True)
            # A worker that is lost a second time had only stalled.
            if not was_sent or worker.id in ticket.lost_on:
                continue
            ticket.lost_on |= {worker.id}
            if (crashes := len(ticket.lost_on)) == _CRASHES_BEFORE_ISOLATION:
                self._metrics.isolated.inc()
            elif crashes > _CRASHES_BEFORE_ISOLATION:
                # Not a retryable error, since a retry would crash three more workers.
                error = EngineError(
                    f"This request lost its worker {crashes} times, and was the last "
                    "one's only request, so it may be the cause. See the server's log."
                )
                culprits.append((ticket, error))
        return culprits

    def preferred(self, ticket: Ticket, workers: list[WorkerHandle]) -> list[WorkerHandle]:
        """Steers ordinary jobs around isolations, and confines those to half of the workers."""
        taken = {other.worker for other in self.granted}
        free = [w for w in workers if not (w in taken or w.load.isolations)]
        if is_suspect(ticket) and 2 * (len(free) - 1) < len(workers):
            return [w for w in workers if w not in free] or workers
        return free or workers

    def begin(self, ticket: Ticket) -> Isolate | None:
        """The command to send in place of the job, if it must run alone."""
        if not is_suspect(ticket):
            return None
        self.granted[ticket] = False
        return Isolate(ticket.choice.job.id)

    def grant(self, worker: WorkerHandle, acked_ids: Iterable[str]) -> list[Ticket]:
        """The jobs that the worker is now ready to run alone."""
        acked = dict.fromkeys(filter(None, map(worker.tickets.get, acked_ids)))
        ready = [ticket for ticket in acked if not self.granted.get(ticket, True)]
        self.granted.update(dict.fromkeys(ready, True))
        return ready

    def end(self, ticket: Ticket) -> Release | None:
        """The command that frees the job's worker, if the job was isolated."""
        return None if self.granted.pop(ticket, None) is None else Release(ticket.choice.job.id)


def is_suspect(ticket: Ticket) -> bool:
    return len(ticket.lost_on) >= _CRASHES_BEFORE_ISOLATION
