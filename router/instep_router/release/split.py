"""Decides which revision of a release gets each request. It does no I/O."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from instep_router.release.card import RouterCard

# Of one revision, in case the first has just gone.
_ROUTERS_TRIED = 2


def shares(own: RouterCard, others: Sequence[RouterCard]) -> dict[str, float]:
    """The part of this router's requests that each revision should get."""
    if own.canary_share:
        return {own.revision: 1.0}
    canaries = [card for card in others if card.canary_share and card.workers]
    canary_share = max((card.canary_share for card in canaries), default=0.0)
    stable = [own, *(card for card in others if not card.canary_share)]
    return _by_workers(canaries, canary_share) | (
        _by_workers(stable, 1 - canary_share) or {own.revision: 1 - canary_share}
    )


def strands_workers(own: RouterCard, others: Sequence[RouterCard]) -> bool:
    """Whether some workers would be out of reach, if this router replaced those in service."""
    return any(
        card.in_service
        and card.revision != own.revision
        and bool(card.canary_share) == bool(own.canary_share)
        and not set(card.workers).issubset(own.workers)
        for card in others
    )


class Split:
    """A smooth weighted round robin over revisions, which is exact even for few requests."""

    def __init__(self) -> None:
        self._shares: dict[str, float] = {}
        self._credits: dict[str, float] = {}
        self._routers: Mapping[str, list[RouterCard]] = {}
        self._turns = itertools.count()

    def update(self, own: RouterCard, others: Sequence[RouterCard]) -> None:
        self._shares = shares(own, others)
        self._credits = {revision: self._credits.get(revision, 0.0) for revision in self._shares}
        self._routers = defaultdict(list)
        for card in others:
            if card.workers:
                self._routers[card.revision].append(card)

    @property
    def revisions(self) -> list[str]:
        return list(self._shares)

    def next(self) -> list[str]:
        """The revision whose turn it is, and then the others, largest first."""
        for revision, share in self._shares.items():
            self._credits[revision] += share
        chosen = max(self._shares, key=lambda r: (self._shares[r] > 0, self._credits[r]))
        self._credits[chosen] -= 1
        return sorted(self._shares, key=lambda r: (r != chosen, -self._shares[r]))

    def lasting(self) -> list[str]:
        """Stable revisions, largest first, and then canaries. It takes no turn."""

        def is_canary(revision: str) -> bool:
            return any(card.canary_share for card in self._routers.get(revision, []))

        return sorted(self._shares, key=lambda r: (is_canary(r), -self._shares[r]))

    def routers_of(self, revision: str) -> list[RouterCard]:
        """Other routers that serve it, beginning with a different one each time."""
        cards, turn = self._routers.get(revision, []), next(self._turns)
        return [cards[(turn + i) % len(cards)] for i in range(min(len(cards), _ROUTERS_TRIED))]


def _by_workers(cards: Sequence[RouterCard], total: float) -> dict[str, float]:
    workers: defaultdict[str, set[str]] = defaultdict(set)
    for card in cards:
        if card.workers:
            workers[card.revision].update(card.workers)
    if not workers:
        return {}
    # The workers of a model that does not change serve every revision, and so decide nothing.
    common = set.intersection(*workers.values())
    counts = {revision: len(ids - common) for revision, ids in workers.items()}
    if not any(counts.values()):
        return {next(iter(counts)): total}
    return {revision: total * count / sum(counts.values()) for revision, count in counts.items()}
