"""Chooses the worker on which a prompt would get its first token soonest. Costs are in tokens."""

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
    """Cache-aware or round-robin routing, over an index of the prefixes that workers have."""

    def __init__(self, routing: Routing) -> None:
        self.cache_aware = routing == "cache-aware"
        self.holders: dict[int, dict[WorkerHandle, int]] = {}
        """For each prefix hash, a count by worker: 1 if cached there, and 1 for each prefill."""
        self._turns = count(1)

    def best(
        self, workers: Sequence[WorkerHandle], length: int, prefix_hashes: PrefixHashes
    ) -> WorkerHandle:
        if len(workers) == 1:
            return workers[0]
        if not self.cache_aware:
            return min(workers, key=lambda worker: worker.last_chosen)
        cached = self._cached_lengths(prefix_hashes)
        return min(workers, key=lambda w: (_cost(w, length - cached.get(w, 0)), w.last_chosen))

    def begin_prefill(self, worker: WorkerHandle, ticket: Ticket) -> None:
        cached = next(
            (end for end, hash_ in reversed(ticket.prefix_hashes) if self._holds(worker, hash_)), 0
        )
        ticket.prefill = ticket.length - cached
        worker.prefill += ticket.prefill
        worker.last_chosen = next(self._turns)
        self._add(worker, (hash_ for _, hash_ in ticket.prefix_hashes))

    def end_prefill(self, worker: WorkerHandle, ticket: Ticket) -> None:
        if ticket.prefill is not None:
            worker.prefill -= ticket.prefill
            ticket.prefill = None
            self._remove(worker, (hash_ for _, hash_ in ticket.prefix_hashes))

    def update(self, worker: WorkerHandle, stored: Iterable[int], removed: Iterable[int]) -> None:
        """Applies a worker's KV events: the prefix hashes that its cache gained and lost."""
        if self.cache_aware:
            gained = set(stored) - worker.cached_prefixes
            lost = worker.cached_prefixes.intersection(removed)
            worker.cached_prefixes |= gained
            worker.cached_prefixes -= lost
            self._add(worker, gained)
            self._remove(worker, lost)

    def _holds(self, worker: WorkerHandle, hash_: int) -> bool:
        return worker in self.holders.get(hash_, ())

    def _cached_lengths(self, prefix_hashes: PrefixHashes) -> dict[WorkerHandle, int]:
        # A recurrent or sliding cache may serve a prefix and none of the shorter ones.
        lengths: dict[WorkerHandle, int] = {}
        for end, hash_ in prefix_hashes:
            if holders := self.holders.get(hash_):
                lengths.update(dict.fromkeys(holders, end))
        return lengths

    def _add(self, worker: WorkerHandle, hashes: Iterable[int]) -> None:
        for hash_ in hashes:
            holders = self.holders.setdefault(hash_, {})
            holders[worker] = holders.get(worker, 0) + 1

    def _remove(self, worker: WorkerHandle, hashes: Iterable[int]) -> None:
        for hash_ in hashes:
            holders = self.holders[hash_]
            if left := holders.pop(worker) - 1:
                holders[worker] = left
            elif not holders:
                del self.holders[hash_]


def _cost(worker: WorkerHandle, uncached: int) -> float:
    """The routing score, in tokens: the worker's queue, and what it must compute of the prompt."""
    load, others = worker.load, worker.other_jobs
    queued: float = worker.prefill + (len(worker.tickets) + others) * _TOKENS_PER_JOB
    if others:
        queued += load.uncomputed_tokens * others / max(load.running + load.waiting, others)
    fullness = (load.pages_in_use + load.pages_cached) / (load.pages_total or 1)
    return queued + uncached * (_COMPUTING + _EVICTING * fullness)
