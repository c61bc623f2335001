"""Chooses the worker on which a prompt would get its first token soonest. Costs are in tokens."""

from collections.abc import Sequence
from itertools import count

from instep_core.kv_messages import BlockSource
from instep_router.config import Routing
from instep_router.dispatch.directory import Directory, Match
from instep_router.dispatch.worker_handle import Claim, WorkerHandle

# One more running stream is taken to cost as much as computing this many prompt tokens. So a short
# shared prefix never piles requests onto one worker, and a long one is worth a short queue.
_TOKENS_PER_JOB = 128
# A token that is computed delays its own request, and then those that queue behind it.
_COMPUTING = 2
# In a full cache it also pushes out a token that someone else may want, as does one that is loaded.
_EVICTING = 1
# The time to load a token as a share of the time to compute it, until a worker has measured both.
_ASSUMED_LOAD_SHARES: dict[BlockSource, float] = {"host": 0.02, "disk": 0.05, "peer": 0.1}
# A fetch first waits for the end of the other worker's step.
_TOKENS_PER_FETCH = 32
# Sending an adapter takes time, and may push out another that is in use.
_TOKENS_PER_ADAPTER = 512
# Sparing the running streams is worth a first token that takes up to this many times as long.
_PREFILL_PATIENCE = 4


class RoutingPolicy:
    """Cache-aware or round-robin routing, over the directory of the workers' prefixes."""

    def __init__(self, routing: Routing) -> None:
        self.directory = Directory()
        self._cache_aware = routing == "cache-aware"
        self._turns = count(1)

    def best(
        self, workers: Sequence[WorkerHandle], length: int, match: Match, adapter: str = ""
    ) -> WorkerHandle:
        if len(workers) == 1:
            return workers[0]
        if not self._cache_aware:
            return min(workers, key=lambda worker: worker.last_chosen)
        return min(workers, key=lambda w: (_cost(w, length, match, adapter), w.last_chosen))

    def begin_prefill(self, claim: Claim) -> Claim:
        claim.worker.prefill += claim.tokens
        claim.worker.last_chosen = next(self._turns)
        self.directory.add_claim(claim)
        return claim

    def end_prefill(self, claim: Claim) -> None:
        claim.worker.prefill -= claim.tokens
        self.directory.remove_claim(claim)


def is_backed_up(prefiller: WorkerHandle, decoder: WorkerHandle, length: int, match: Match) -> bool:
    """Whether the prefill worker's queue is so long that the other had better read the prompt."""
    if not _queued(prefiller):
        return False
    # On its own, the other would have to compute what its jobs only await.
    there, here = (
        _queued(w) + _work(w, length, match.length(w, "device", "computing"), match)
        for w in (prefiller, decoder)
    )
    rates = prefiller.load.prefill_tokens_per_second, decoder.load.prefill_tokens_per_second
    if all(rates):
        there, here = there / rates[0], here / rates[1]
    return there > _PREFILL_PATIENCE * here


def _cost(worker: WorkerHandle, length: int, match: Match, adapter: str) -> float:
    """The routing score: the worker's queue, and what it must load and compute of the prompt."""
    load = worker.load
    fullness = (load.pages_in_use + load.pages_cached) / (load.pages_total or 1)
    cached = match.length(worker, "device", "computing", "awaited")
    work = _work(worker, length, cached, match)
    cost = _queued(worker) + work * _COMPUTING + (length - cached) * _EVICTING * fullness
    return cost + (_TOKENS_PER_ADAPTER if adapter and not worker.has_adapter(adapter) else 0)


def _queued(worker: WorkerHandle) -> float:
    load, others = worker.load, worker.other_jobs
    jobs = len(worker.tickets) + len(worker.prefills) + others
    queued: float = worker.prefill + jobs * _TOKENS_PER_JOB
    if others:
        queued += load.uncomputed_tokens * others / max(load.running + load.waiting, others)
    return queued


def _work(worker: WorkerHandle, length: int, cached: int, match: Match) -> float:
    """The time until the worker has the whole prompt, as the tokens it could compute meanwhile."""
    _, remote = match.source_for(worker) or (None, 0)
    stages: tuple[tuple[BlockSource, int, int], ...] = (
        ("host", match.length(worker, "host"), 0),
        ("disk", match.length(worker, "disk"), 0),
        ("peer", remote, _TOKENS_PER_FETCH),
    )
    work, reached = 0.0, cached
    for source, end, overhead in stages:
        if (gain := end - reached) > 0:
            work += min(overhead + gain * _load_share(worker, source), gain)
            reached = end
    return work + length - reached


def _load_share(worker: WorkerHandle, source: BlockSource) -> float:
    rate = worker.load.prefill_tokens_per_second
    for traffic in worker.load.sources:
        if traffic.source == source and traffic.loaded_tokens_total and rate:
            return rate * traffic.load_seconds_total / traffic.loaded_tokens_total
    return _ASSUMED_LOAD_SHARES[source]
