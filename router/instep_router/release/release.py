"""A router's place in its release: where its requests go, and whether it is in service."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter

from instep_core import errors
from instep_router.access.request_context import current_request
from instep_router.release.card import RouterCard
from instep_router.release.peer import Peer
from instep_router.release.split import Split, strands_workers

T = TypeVar("T")

NOT_HERE = frozenset({401, 404, 409})
"""HTTP statuses by which a revision says that the key, model or fingerprint is another's."""
NOT_NOW = frozenset({429, 503})
_STATUSES: dict[type[errors.InstepError], int] = {
    errors.ModelNotFoundError: 404,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
}
# A router that has ended may have sent more than its callers have read.
_LINGER_SECONDS = 10.0


class DeclinedError(Exception):
    """A router has done nothing with a request, which another may take."""

    def __init__(self, status: int, error: Exception) -> None:
        self.status = status
        self.error = error


@contextlib.contextmanager
def declining(begun: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Turns this router's refusals into `DeclinedError`, unless it has answered or written."""
    try:
        yield
    except tuple(_STATUSES) as error:
        if begun() or current_request().wrote:
            raise
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        raise DeclinedError(status, error) from None


def unreachable() -> errors.UnavailableError:
    return errors.UnavailableError("The router that had this request is gone. Send it again.")


class Release:
    """Inert until `update` is first called: a router of no release answers everything itself."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.draining = False
        self._own: RouterCard | None = None
        self._held = False
        self._closed = False
        self._peers: dict[str, Peer] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._split = Split()
        self._open = 0
        self._idle = asyncio.Event()
        self._changed = asyncio.Event()
        forwarded = Counter(
            "instep_forwarded_requests",
            "Requests that another router of the release answered, by that router's track.",
            ("track",),
            registry=registry,
        )
        self._forwarded = forwarded.labels("stable"), forwarded.labels("canary")

    def join(self) -> None:
        """Keeps the router out of service until it has seen the others."""
        self._held = True
        self._announce()

    def update(self, own: RouterCard, others: Sequence[RouterCard]) -> None:
        if self._closed:
            return
        self._own = own
        self._split.update(own, others)
        # Once in service it stays, or two revisions could each wait for the other.
        if self._held and own.workers and not strands_workers(own, others):
            self._held = False
        for gone in self._peers.keys() - {card.id for card in others}:
            task = asyncio.create_task(_close_later(self._peers.pop(gone)))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
        for card in others:
            self._peers.setdefault(card.id, Peer(card)).card = card
        self._announce()

    def in_service(self, serving: bool) -> bool:
        """Whether to take traffic. `serving` says whether this router has a worker of its own."""
        if self._held or self.draining:
            return False
        cards = (peer.card for peer in self._peers.values())
        return serving or (self.splits and any(c.workers and not c.canary_share for c in cards))

    async def until_flipped(self, serving: bool, was: bool) -> None:
        """Returns once `in_service(serving)` is no longer `was`."""
        while self.in_service(serving) == was:
            await self._changed.wait()

    @property
    def splits(self) -> bool:
        """Whether another revision has workers to share with."""
        own = self._own
        return own is not None and self._split.revisions != [own.revision]

    @property
    def has_peers(self) -> bool:
        return bool(self._peers)

    async def answer(
        self, attempt: Callable[[Peer | None], Awaitable[T]], *, lasting: bool = False
    ) -> T:
        """Offers a request to the revision whose turn it is, and to the others if it declines.

        `attempt` gets None for this router. If all decline, the most telling error is raised.
        `lasting` is for a new context, which a canary's tokenizer would tie to the canary.
        """
        assert self._own
        declined: list[DeclinedError] = []
        for revision in self._split.lasting() if lasting else self._split.next():
            here = revision == self._own.revision and not self.draining
            for card in [None] if here else self._split.routers_of(revision):
                # A canary takes only its share, however busy the others are.
                if card and card.canary_share and any(d.status in NOT_NOW for d in declined):
                    break
                if card and card.id not in self._peers:
                    continue
                try:
                    return await attempt(self._peers[card.id] if card else None)
                except DeclinedError as refusal:
                    declined.append(refusal)
                    if refusal.status != 503:
                        break
        if not declined:
            raise errors.UnavailableError("The server is shutting down, and takes no new requests.")
        raise max(declined, key=lambda d: (d.status == 429, d.status in NOT_NOW)).error

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """Around a request that may be forwarded, so that a drain waits for it."""
        self._open += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()

    def count(self, peer: Peer) -> None:
        self._forwarded[bool(peer.card.canary_share)].inc()

    def begin_drain(self) -> None:
        self.draining = True
        self._announce()

    async def until_idle(self) -> None:
        while self._open:
            await self._idle.wait()

    async def close(self) -> None:
        """Ends the forwarded requests. Later ones find no peer, and are refused."""
        self._closed = True
        for task in self._closing:
            task.cancel()
        closing = [peer.close() for peer in self._peers.values()]
        self._peers.clear()
        await asyncio.gather(*closing, *self._closing, return_exceptions=True)

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


async def _close_later(peer: Peer) -> None:
    """This also ends the requests that wait on a machine which has vanished."""
    try:
        await asyncio.sleep(_LINGER_SECONDS)
    finally:
        await peer.close()
