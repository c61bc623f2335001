"""Loads a waiting sequence's pages into the prefix cache: from the tiers, then from its peer."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from instep_core.kv_messages import BlockQuery, BlockSource, Peer
from instep_core.prefixes import cache_scope
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.prefix_tree import common_length
from instep_workers.kv_transfer.blocks import (
    BLOCK_TOKENS,
    Block,
    BlockNames,
    block_start,
    part_blocks,
)
from instep_workers.kv_transfer.finder import Finder, Holdings
from instep_workers.kv_transfer.landing import Landing
from instep_workers.kv_transfer.meters import Meter
from instep_workers.kv_transfer.tasks import AskTask, BlockLoad, Copier, LoadTask

ASK_SECONDS = 15.0
"""How long a peer has to answer a query. It answers between steps, and a step can be long."""
ARRIVAL_SECONDS = 3.0
"""How long a peer that should be computing may know nothing of the job."""
LONGEST_WAIT_SECONDS = 600.0
"""The longest wait for a peer that has the job, in its queue or running."""
# A load is given up after twice the time to compute its tokens, within these bounds.
_LEAST_LOAD_SECONDS = 2.0
_MOST_LOAD_SECONDS = 15.0
_SLOWEST_BYTES_PER_SECOND = 20e6
# After a damaged block is discarded, a slower tier may have a good copy.
_TIER_TRIES = 2


@dataclass(slots=True, eq=False)
class _Wait:
    """One sequence's wait for its pages."""

    sequence: Sequence
    names: BlockNames
    landing: Landing
    began: float
    cached: int
    """How many items the prefix cache can serve."""
    pages: int
    """How many pages the sequence needs to start."""
    peer: Peer | None
    """The peer to ask. None once it has no more to give."""
    tier_tries: int = _TIER_TRIES
    received: int = 0
    """How far a peer that is computing has handed on its blocks."""
    peer_had_job: bool = False
    task: LoadTask | AskTask | None = None
    blocks: list[Block] = field(default_factory=list)
    """The blocks of a `LoadTask`, in its order."""
    deadline: float = math.inf
    sources: dict[int, BlockSource] = field(default_factory=dict)
    """Where the block that starts at each position came from."""


class Loader:
    """The scheduler's `PageLoader`. However a wait ends, the sequence then computes the rest."""

    def __init__(
        self,
        holdings: Holdings,
        copier: Copier,
        meters: Mapping[BlockSource, Meter],
        clock: Callable[[], float],
        tokens_per_second: Callable[[], float],
        *,
        always: bool,
    ) -> None:
        """`tokens_per_second` is the rate of computing, or zero. `always` loads at any rate."""
        self._holdings, self._copier, self._meters = holdings, copier, meters
        self._clock, self._tokens_per_second, self._always = clock, tokens_per_second, always
        self._waits: dict[Sequence, _Wait] = {}
        self._tasks: dict[LoadTask | AskTask, _Wait] = {}
        """Tasks under way. A cancelled sequence's pages are held until its task comes back."""
        self._followers: set[Sequence] = set()
        """Sequences that wait for another's load."""

    @property
    def loads(self) -> int:
        return len(self._tasks)

    @property
    def pages_to_come(self) -> int:
        return sum(max(wait.pages - wait.landing.pages, 0) for wait in self._waits.values())

    @property
    def deadline(self) -> float:
        return min((wait.deadline for wait in self._waits.values()), default=math.inf)

    def has_sources(self, sequence: Sequence) -> bool:
        return bool(self._holdings.stores) or self._peer_of(sequence) is not None

    def begin(self, sequence: Sequence, cached: int, pages: int) -> bool:
        holdings, peer = self._holdings, self._peer_of(sequence)
        if sequence.reusable - cached < self._least_gain(peer):
            return False
        if not holdings.cache.is_current(sequence.table):
            return False
        if self._is_being_loaded(sequence, cached):
            self._followers.add(sequence)
        else:
            names = holdings.names(sequence.table)
            wait = _Wait(sequence, names, Landing(holdings), self._clock(), cached, pages, peer)
            if not self._start_next(wait):
                wait.landing.release()
                return False
            self._waits[sequence] = wait
        sequence.loading = sequence.loaded = True
        return True

    def forget(self, sequence: Sequence) -> None:
        self._followers.discard(sequence)
        if (wait := self._waits.pop(sequence, None)) and wait.task:
            self._copier.abandon(wait.task)

    def expire(self) -> None:
        now = self._clock()
        for wait in self._waits.values():
            if wait.task and wait.deadline <= now:
                wait.deadline, wait.tier_tries = math.inf, 0
                self._copier.abandon(wait.task)

    def finish(self, task: LoadTask | AskTask) -> None:
        wait = self._tasks.pop(task)
        wanted = self._waits.get(wait.sequence) is wait
        if isinstance(task, LoadTask):
            self._land(wait, task, wanted)
        elif wanted and self._take_offer(wait, task):
            return
        if not (wanted and self._start_next(wait)):
            wait.landing.release()
            self._waits.pop(wait.sequence, None)
            wait.sequence.loading = False
        for follower in self._followers:
            follower.loading, follower.lookup_due = False, True
        self._followers.clear()

    def _peer_of(self, sequence: Sequence) -> Peer | None:
        fresh = sequence.admitted_at is None and "peer" in self._meters
        return sequence.job.peer if fresh else None

    def _least_gain(self, peer: Peer | None) -> int:
        """The fewest tokens worth loading. Computing a few costs less than waiting a step."""
        return 1 if self._always or (peer and peer.computing) else PAGE_TOKENS

    def _is_being_loaded(self, sequence: Sequence, cached: int) -> bool:
        """Whether another's load may bring most of what it lacks."""
        table = sequence.table
        for wait in self._waits.values():
            other, peer = wait.sequence.table, wait.peer
            # The wait for a peer's queue is long, and only for those that were sent to it.
            if other.namespace != table.namespace or (
                peer and peer.computing and peer != sequence.job.peer
            ):
                continue
            shared = min(common_length(other.items, table.items), wait.sequence.reusable)
            if 2 * (shared - cached) > sequence.reusable - cached:
                return True
        return False

    def _start_next(self, wait: _Wait) -> bool:
        """Starts the wait's next task. False if there is none."""
        sequence, holdings = wait.sequence, self._holdings
        table, limit = sequence.table, sequence.reusable
        enough = wait.cached + self._least_gain(wait.peer) - 1
        if wait.tier_tries and holdings.stores:
            wait.tier_tries -= 1
            length = Finder(holdings, table, wait.names).longest(limit, enough)
            if length and self._load(wait, length):
                return True
        wait.tier_tries = 0
        if wait.peer is None or limit <= enough:
            return False
        query = BlockQuery(
            scope=holdings.scope,
            items=tuple(table.items),
            cache_salt=cache_scope(sequence.job.cache_salt, sequence.job.adapter),
            limit=limit,
            unbroken=tuple(table.unbroken),
            after=max(wait.cached, wait.received),
            wait=wait.peer.computing,
        )
        self._start(wait, AskTask(wait.peer.address, query), ASK_SECONDS)
        return True

    def _take_offer(self, wait: _Wait, task: AskTask) -> bool:
        """Returns whether it has started a load."""
        peer, offer, waited = wait.peer, task.offer, self._clock() - wait.began
        assert peer is not None
        if offer is None or not 0 <= offer.length <= len(wait.sequence.table):
            self._meters["peer"].failures["late"] += 1
            wait.peer = None
            return False
        news = offer.length > task.query.after
        if offer.pending and waited < LONGEST_WAIT_SECONDS:
            wait.peer_had_job = True
            if news and self._load(wait, offer.length, peer, part_blocks(0, offer.length)):
                wait.received = offer.length
                return True
            wait.peer = None if news else peer
            return False
        if peer.computing and not (news or wait.peer_had_job) and waited < ARRIVAL_SECONDS:
            return False
        wait.peer = None
        gains = not offer.pending and min(offer.length, wait.sequence.reusable) > wait.cached
        return gains and self._load(wait, offer.length, peer)

    def _load(
        self,
        wait: _Wait,
        length: int,
        peer: Peer | None = None,
        blocks: Iterable[Block] | None = None,
    ) -> bool:
        """Starts to load what the device lacks of a prefix, if there is room and it pays."""
        holdings, usable = self._holdings, min(length, wait.sequence.reusable)
        finder, landing = Finder(holdings, wait.sequence.table, wait.names), Landing(holdings)
        lacking: dict[Block, BlockSource] = {}
        for block in reversed(list(blocks or holdings.format.blocks_for(length, usable))):
            origin = finder.origin(block)
            if origin is None or isinstance(origin, str):
                lacking[block] = origin or "peer"
            else:
                landing.hold(block, origin.rows)
        wait.landing.release()
        wait.landing = landing
        sizes: Counter[BlockSource] = Counter()
        for block, source in lacking.items():
            sizes[source] += holdings.format.bytes_of(block)
        # A tier can lose a block at any time, even since the lookup.
        if ("peer" in sizes and not peer) or not landing.has_room(list(lacking)):
            return False
        seconds = self._time_allowed(sizes, usable - wait.cached, bool(peer and peer.computing))
        if not seconds:
            return False
        wait.blocks = list(lacking)
        loads = [
            BlockLoad(
                wait.names.key(block),
                source,
                landing.allocate(block),
                holdings.format.bytes_of(block),
            )
            for block, source in lacking.items()
        ]
        self._start(wait, LoadTask(loads, peer.address if peer else ""), seconds)
        return True

    def _time_allowed(self, sizes: Counter[BlockSource], tokens: int, forced: bool) -> float:
        """A load's timeout, or zero if computing the tokens is expected to be quicker."""
        most = _MOST_LOAD_SECONDS + sizes.total() / _SLOWEST_BYTES_PER_SECOND
        if forced or self._always or not (rate := self._tokens_per_second()):
            return most
        each = {source: self._meters[source].seconds_for(size) for source, size in sizes.items()}
        if sum(each.values()) > tokens / rate:
            self._meters[max(each, key=each.__getitem__)].decline(tokens)
            return 0.0
        return min(max(2 * tokens / rate, _LEAST_LOAD_SECONDS), most)

    def _start(self, wait: _Wait, task: LoadTask | AskTask, seconds: float) -> None:
        wait.task, wait.deadline = task, self._clock() + seconds
        self._tasks[task] = wait
        self._copier.start(task)

    def _land(self, wait: _Wait, task: LoadTask, wanted: bool) -> None:
        asked: Counter[BlockSource] = Counter()
        loaded: Counter[BlockSource] = Counter()
        for block, load in zip(wait.blocks, task.blocks, strict=True):
            asked[load.source] += load.size
            if load.failure is None:
                loaded[load.source] += load.size
                wait.sources.setdefault(block.start, load.source)
                continue
            wait.landing.drop(block)
            if wanted:
                self._meters[load.source].failures[load.failure] += 1
            if load.source == "peer":
                wait.peer = None
        if asked == loaded:
            wait.tier_tries = 0
        wait.landing.publish(wait.sequence.table)
        for source, size in asked.items() if wanted else ():
            self._meters[source].record_load(loaded[source], task.seconds * size / asked.total())
        if wanted and wait.sources:
            self._count_tokens(wait)

    def _count_tokens(self, wait: _Wait) -> None:
        sequence = wait.sequence
        cached = self._holdings.cache.match(sequence.table, sequence.reusable).prefix.length
        # Pages that were here all along became a hit through the last block, such as a snapshot.
        last = wait.sources[max(wait.sources)]
        for start in range(block_start(wait.cached + 1), cached, BLOCK_TOKENS):
            tokens = min(start + BLOCK_TOKENS, cached) - max(start, wait.cached)
            self._meters[wait.sources.get(start, last)].loaded_tokens += max(tokens, 0)
        wait.cached = max(cached, wait.cached)
