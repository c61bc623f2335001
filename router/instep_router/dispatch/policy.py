"""Picks the worker on which a prompt would get its first token soonest. Costs are in tokens."""

from collections.abc import Iterable, Sequence
from itertools import count

from instep_router.config import Routing
from instep_router.dispatch.worker_handle import PrefixHashes, Ticket, WorkerHandle

# One more running stream is taken to cost as much as computing this many prompt tokens. So a short
# shared prefix never piles requests onto one worker, and a long one is worth a short queue.
_TOKENS_PER_JOB = 128
# A token that is computed delays its own request, and then those that queue behind it.
_COMPUTING = 2
# In a full cache it also pushes out a token that someone else may want.
_EVICTING = 1


class RoutingPolicy:
    """Knows what each worker has listed of its cache, and the prompts that it is computing."""

    def __init__(self, routing: Routing) -> None:
        self.reads_caches = routing == "cache-aware"
        self._holders: dict[int, dict[WorkerHandle, int]] = {}
        """For each prefix's name, how many reasons there are to look for it on each worker."""
        self._turns = count(1)

    def best(
        self, replicas: Sequence[WorkerHandle], length: int, milestones: PrefixHashes
    ) -> WorkerHandle:
        if len(replicas) == 1:
            return replicas[0]
        if not self.reads_caches:
            return min(replicas, key=lambda replica: replica.last_chosen)
        cached = self._cached_lengths(milestones)
        return min(replicas, key=lambda r: (_cost(r, length - cached.get(r, 0)), r.last_chosen))

    def begin_prefill(self, replica: WorkerHandle, ticket: Ticket, length: int) -> None:
        cached = next(
            (end for end, name in reversed(ticket.milestones) if self._holds(replica, name)), 0
        )
        ticket.prefill = length - cached
        replica.prefill += ticket.prefill
        replica.last_chosen = next(self._turns)
        self._add(replica, (name for _, name in ticket.milestones))

    def end_prefill(self, replica: WorkerHandle, ticket: Ticket) -> None:
        if ticket.prefill is not None:
            replica.prefill -= ticket.prefill
            ticket.prefill = None
            self._remove(replica, (name for _, name in ticket.milestones))

    def update(self, replica: WorkerHandle, listed: Iterable[int], unlisted: Iterable[int]) -> None:
        if self.reads_caches:
            gained, lost = set(listed) - replica.listed, replica.listed.intersection(unlisted)
            replica.listed |= gained
            replica.listed -= lost
            self._add(replica, gained)
            self._remove(replica, lost)

    def _holds(self, replica: WorkerHandle, name: int) -> bool:
        return replica in self._holders.get(name, ())

    def _cached_lengths(self, milestones: PrefixHashes) -> dict[WorkerHandle, int]:
        # A recurrent or sliding cache may serve a prefix and none of the shorter ones.
        lengths: dict[WorkerHandle, int] = {}
        for end, name in milestones:
            if holders := self._holders.get(name):
                lengths.update(dict.fromkeys(holders, end))
        return lengths

    def _add(self, replica: WorkerHandle, names: Iterable[int]) -> None:
        for name in names:
            holders = self._holders.setdefault(name, {})
            holders[replica] = holders.get(replica, 0) + 1

    def _remove(self, replica: WorkerHandle, names: Iterable[int]) -> None:
        for name in names:
            holders = self._holders[name]
            if reasons := holders.pop(replica) - 1:
                holders[replica] = reasons
            elif not holders:
                del self._holders[name]


def _cost(replica: WorkerHandle, uncached: int) -> float:
    load, others = replica.load, replica.other_jobs
    queued: float = replica.prefill + (len(replica.tickets) + others) * _TOKENS_PER_JOB
    if others:
        queued += load.uncomputed_tokens * others / max(load.running + load.waiting, others)
    fullness = (load.pages_in_use + load.pages_cached) / (load.pages_total or 1)
    return queued + uncached * (_COMPUTING + _EVICTING * fullness)
