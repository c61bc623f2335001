"""Decides from which other worker a job gets its pages, and runs prompts on prefill workers.

Disaggregation, a drain and a prefix that is cached elsewhere are one case: the job names a peer.
Its worker fetches what it can and computes the rest, so no failure of the peer needs a remedy here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from instep_core.kv_messages import Peer
from instep_core.messages import Cancel, Job, Progress
from instep_core.sampling import Sampling
from instep_router.config import RouterConfig
from instep_router.dispatch.directory import Match
from instep_router.dispatch.isolation import is_suspect
from instep_router.dispatch.policy import RoutingPolicy, is_backed_up
from instep_router.dispatch.worker_handle import Claim, Prefill, Ticket, WorkerHandle
from instep_router.observability.metrics import Metrics

_FEWEST_TOKENS_TO_FETCH = 64


class Handoffs:
    """A record of which job takes pages from which worker, until its first progress."""

    def __init__(
        self,
        config: RouterConfig,
        metrics: Metrics,
        policy: RoutingPolicy,
        workers: Mapping[str, WorkerHandle],
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._policy = policy
        self._workers = workers
        self._numbers = count()

    def begin(
        self,
        tickets: Sequence[Ticket],
        worker: WorkerHandle,
        match: Match,
        left: WorkerHandle | None = None,
    ) -> None:
        """Sets `peer` and `claim` of one prompt's jobs, which are about to be sent to `worker`.

        `left` is the draining worker that has just run them.
        """
        first = tickets[0]
        peer: Peer | None
        if left and worker.can_fetch_from(left):
            peer, uncached = self._borrow(tickets, left), 1
        else:
            source, uncached = _nearest(worker, first.length, match)
            if prefiller := self._choose_prefiller(first, worker, uncached, match):
                peer, uncached = self._start_prefill(tickets, prefiller, match), 1
            else:
                peer = self._borrow(tickets, source) if source else None
        for ticket in tickets:
            # The other choices share the first one's pages.
            tokens = uncached if ticket is first else 0
            ticket.peer = peer
            ticket.claim = self._policy.begin_prefill(
                Claim(worker, tokens, ticket.prefix_hashes, fetching=peer is not None)
            )

    def end(self, ticket: Ticket) -> None:
        """The job has made progress, or has left its worker."""
        if ticket.claim is None:
            return
        self._policy.end_prefill(ticket.claim)
        for source in ticket.sources:
            source.borrowers.discard(ticket)
            source.freed.set()
        if prefill := ticket.prefill:
            prefill.tickets.remove(ticket)
            if not prefill.tickets:
                prefill.claim.worker.send([Cancel(prefill.id)])
                self._end_prefill(prefill, "cancelled")
        ticket.claim, ticket.peer, ticket.prefill, ticket.sources = None, None, None, ()

    def advance(self, prefill: Prefill, progress: Progress) -> None:
        # An error is not passed on: if the request caused it, the job's own worker meets it too.
        if progress.finish or progress.error:
            self._end_prefill(prefill, "failed" if progress.error else "completed")

    def lose(self, worker: WorkerHandle, *, blame: bool) -> None:
        """`blame` says that a prompt may have been the cause, and must not try another."""
        for prefill in list(worker.prefills.values()):
            for ticket in prefill.tickets:
                ticket.lost_a_prefiller |= blame
            self._end_prefill(prefill, "failed")
        worker.borrowers.clear()
        worker.freed.set()

    def _choose_prefiller(
        self, ticket: Ticket, worker: WorkerHandle, uncached: int, match: Match
    ) -> WorkerHandle | None:
        choice = ticket.choice
        # Scores come from the logits at every position, which are not in the pages.
        scoring = choice.job.sampling.score_prompt and choice.started is None
        risky = ticket.lost_a_prefiller or is_suspect(ticket)
        if uncached <= self._config.prefill_threshold or scoring or risky:
            return None
        able = [
            other
            for other in self._workers.values()
            if other.info.prefill_only and other.can_run(ticket) and worker.can_fetch_from(other)
        ]
        if not able:
            return None
        limit = self._config.max_jobs_per_worker
        if free := [
            other
            for other in able
            if len(other.prefills) + other.other_jobs < limit
            and not is_backed_up(other, worker, ticket.length, match)
        ]:
            return self._policy.best(free, ticket.length, match, choice.job.adapter)
        self._metrics.prefills.labels("declined").inc()
        return None

    def _start_prefill(
        self, tickets: Sequence[Ticket], prefiller: WorkerHandle, match: Match
    ) -> Peer:
        first = tickets[0]
        # The earlier turns of a conversation are on the worker that answered them.
        source, uncached = _nearest(prefiller, first.length, match)
        job = replace(
            _prompt_only(first.remaining_job(), next(self._numbers)),
            peer=self._borrow(tickets, source) if source else None,
        )
        claim = Claim(prefiller, uncached, first.prefix_hashes, fetching=source is not None)
        prefill = Prefill(job.id, self._policy.begin_prefill(claim), set(tickets))
        prefiller.prefills[job.id] = prefill
        for ticket in tickets:
            ticket.prefill = prefill
        prefiller.send([job])
        return replace(self._borrow(tickets, prefiller), computing=True)

    def _end_prefill(self, prefill: Prefill, outcome: str) -> None:
        worker = prefill.claim.worker
        del worker.prefills[prefill.id]
        worker.freed.set()
        self._policy.end_prefill(prefill.claim)
        for ticket in prefill.tickets:
            ticket.prefill = None
        self._metrics.prefills.labels(outcome).inc()

    def _borrow(self, tickets: Sequence[Ticket], source: WorkerHandle) -> Peer:
        source.borrowers.update(tickets)
        for ticket in tickets:
            ticket.sources += (source,)
        return Peer(source.id)


def _nearest(worker: WorkerHandle, length: int, match: Match) -> tuple[WorkerHandle | None, int]:
    """The peer to fetch from, if any has enough more than `worker`, and the tokens then left."""
    # What another job still awaits does not count, or this one would begin to compute it.
    own = match.length(worker, "device", "host", "disk", "computing")
    source, theirs = match.source_for(worker) or (None, 0)
    if theirs - own >= _FEWEST_TOKENS_TO_FETCH:
        return source, length - theirs
    return None, length - own


def _prompt_only(job: Job, number: int) -> Job:
    """A job that computes the same pages, and samples nothing."""
    return replace(
        job,
        id=f"{job.id}/prefill-{number}",
        prompt=job.prompt + job.generated,
        generated=(),
        sampling=Sampling(seed=0, max_tokens=0),
    )
