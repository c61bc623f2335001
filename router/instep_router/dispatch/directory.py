"""The router's index of which worker has which prefix, and in which tier."""

from collections.abc import Iterable
from itertools import islice
from typing import Literal, get_args

from instep_core.kv_messages import Tier
from instep_router.dispatch.worker_handle import Claim, PrefixHashes, WorkerHandle

Listing = Literal["device", Tier]
Place = Literal[Listing, "computing", "awaited"]
"""Where a worker has a prefix, or that one of its jobs is computing it or awaits its pages."""

MAX_TIER_ENTRIES = 500_000
"""The bound for all host and disk tiers together. A device's listing is bounded by its cache."""


class Match:
    """The longest prefix of one prompt that each worker has in each place."""

    def __init__(self, lengths: dict[Place, dict[WorkerHandle, int]]) -> None:
        self._lengths = lengths
        self._sources: dict[str, tuple[WorkerHandle, int]] = {}
        # Of equal prefixes, the one in the fastest tier wins, and then the least busy source.
        for listing in get_args(Listing):
            holders = lengths.get(listing, {})
            for worker in sorted(holders, key=lambda holder: len(holder.borrowers)):
                best = self._sources.get(worker.info.block_scope)
                if worker.lends and (best is None or holders[worker] > best[1]):
                    self._sources[worker.info.block_scope] = worker, holders[worker]

    def length(self, worker: WorkerHandle, *places: Place) -> int:
        found = (self._lengths[place].get(worker, 0) for place in places if place in self._lengths)
        return max(found, default=0)

    def source_for(self, worker: WorkerHandle) -> tuple[WorkerHandle, int] | None:
        """The other worker from which it could fetch the longest prefix, and that length."""
        source = self._sources.get(worker.info.block_scope)
        return source if source and worker.can_fetch_from(source[0]) else None


class Directory:
    """The prefix hashes that workers have announced in KV events, or are about to have.

    It only steers: an entry that is missing or out of date costs time.
    """

    def __init__(self) -> None:
        self.holders: dict[Place, dict[int, dict[WorkerHandle, int]]] = {
            place: {} for place in get_args(Place)
        }
        """For each place and prefix hash, a count by worker."""
        self._listed: dict[Listing, dict[WorkerHandle, dict[int, None]]] = {
            listing: {} for listing in get_args(Listing)
        }
        """Each worker's prefix hashes, oldest first."""

    @property
    def entries(self) -> int:
        return sum(len(hashes) for lists in self._listed.values() for hashes in lists.values())

    def match(self, prefix_hashes: PrefixHashes) -> Match:
        # A recurrent or sliding cache may serve a prefix and none of the shorter ones.
        lengths: dict[Place, dict[WorkerHandle, int]] = {}
        for place, index in self.holders.items():
            for end, hash_ in prefix_hashes if index else ():
                if holders := index.get(hash_):
                    lengths.setdefault(place, {}).update(dict.fromkeys(holders, end))
        return Match(lengths)

    def update(
        self, worker: WorkerHandle, listing: Listing, gained: Iterable[int], lost: Iterable[int]
    ) -> None:
        """Applies the KV events of a worker's cache, or of one of its tiers."""
        listed = self._listed[listing].setdefault(worker, {})
        new = dict.fromkeys(hash_ for hash_ in gained if hash_ not in listed)
        listed.update(new)
        self._add(listing, worker, new)
        self._unlist(worker, listing, listed.keys() & lost)
        if new and listing != "device":
            self._trim()

    def forget(self, worker: WorkerHandle) -> None:
        for listing, lists in self._listed.items():
            self._remove(listing, worker, lists.pop(worker, ()))

    def add_claim(self, claim: Claim) -> None:
        self._add(_place_of(claim), claim.worker, (hash_ for _, hash_ in claim.prefix_hashes))

    def remove_claim(self, claim: Claim) -> None:
        self._remove(_place_of(claim), claim.worker, (hash_ for _, hash_ in claim.prefix_hashes))

    def _trim(self) -> None:
        """Holds each tier of each worker to an equal share, by forgetting its oldest entries."""
        tiers: tuple[Tier, ...] = get_args(Tier)
        share = MAX_TIER_ENTRIES // sum(len(self._listed[tier]) for tier in tiers)
        for tier in tiers:
            for worker, listed in self._listed[tier].items():
                if len(listed) > share:
                    # In batches, since finding a dict's first keys is slow after many removals.
                    excess = len(listed) - share + share // 16
                    self._unlist(worker, tier, set(islice(listed, excess)))

    def _unlist(self, worker: WorkerHandle, listing: Listing, hashes: set[int]) -> None:
        listed = self._listed[listing][worker]
        for hash_ in hashes:
            del listed[hash_]
        self._remove(listing, worker, hashes)

    def _add(self, place: Place, worker: WorkerHandle, hashes: Iterable[int]) -> None:
        index = self.holders[place]
        for hash_ in hashes:
            holders = index.setdefault(hash_, {})
            holders[worker] = holders.get(worker, 0) + 1

    def _remove(self, place: Place, worker: WorkerHandle, hashes: Iterable[int]) -> None:
        index = self.holders[place]
        for hash_ in hashes:
            holders = index[hash_]
            if left := holders.pop(worker) - 1:
                holders[worker] = left
            elif not holders:
                del index[hash_]


def _place_of(claim: Claim) -> Place:
    return "awaited" if claim.fetching else "computing"
