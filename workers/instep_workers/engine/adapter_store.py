"""Decides which LoRA adapters a worker holds, and when each job may have its own."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Protocol

from instep_core.errors import ConfigError, EngineError, InstepError, InvalidRequestError
from instep_core.messages import Ack, AdapterContent, Load
from instep_core.peers import BlockData
from instep_kernels.low_rank import MAX_ADAPTER_SLOTS
from instep_workers.engine.sequence import Sequence

_log = logging.getLogger(__name__)

NO_ADAPTERS = "This model takes no adapters."
MAX_FETCHES = 4
"""Snapshots that are asked for, or wait in host memory, at once."""


class AdapterMemory(Protocol):
    """Adapters' weights on all of a worker's ranks. No ticket is used twice."""

    def prepare(self, ticket: int, digest: str, snapshot: BlockData) -> Future[int]:
        """Checks and packs it beside the steps. The result is its most bytes on any rank."""

    def install(self, ticket: int) -> int:
        """Gives a prepared adapter a slot, which later steps may name."""

    def drop(self, ticket: int) -> None:
        """Frees it, installed or not. No step in flight may name its slot."""


@dataclass(slots=True)
class _Held:
    ticket: int
    slot: int
    size: int
    users: set[str] = field(default_factory=set)
    """The jobs that have been given its slot."""


@dataclass(slots=True)
class _Wanted:
    """An adapter that jobs or checks wait for."""

    ticket: int
    waiters: dict[str, Sequence | None] = field(default_factory=dict)
    """By id. None is a `LoadAdapter`."""
    asked: str | None = None
    """The waiter whose router has been asked for the snapshot."""
    snapshot: BlockData | None = None
    prepared: Future[int] | None = None


class AdapterStore:
    """Keeps adapters within a budget, and evicts the least recently used that no job has.

    A job keeps its adapter until it ends, and needs nothing more from here, so jobs cannot
    deadlock. Adapters get room one at a time, in order. If the next finds none, some are chosen to
    leave and take no new jobs, so none starves. It runs between steps, and is not thread-safe.
    """

    def __init__(
        self, memory: AdapterMemory, budget: int, max_adapters: int = MAX_ADAPTER_SLOTS
    ) -> None:
        self.budget, self.max_adapters = budget, max_adapters
        self.wake: Callable[[], object] = lambda: None
        """Called from another thread when `due` has become true."""
        self._memory = memory
        self._held: OrderedDict[str, _Held] = OrderedDict()
        """By digest, the least recently used first."""
        self._wanted: dict[str, _Wanted] = {}
        self._digests: dict[str, str] = {}
        """What each job and check names."""
        self._next: str | None = None
        """The wanted adapter whose turn it is."""
        self._leaving: set[str] = set()
        self._tickets = count()
        self._changed = False
        self._unseen: Future[int] | None = None
        """A preparation whose end has not been dealt with."""
        self._failed: list[tuple[str, InstepError]] = []
        self._replies: list[Ack] = []
        self._bytes = self._loads = self._evictions = 0
        self._requests: dict[str, str] = {}

    @property
    def due(self) -> bool:
        """Whether `advance` would get anything done."""
        return self._changed or bool(self._unseen and self._unseen.done())

    @property
    def waiting(self) -> bool:
        return bool(self._wanted)

    @property
    def preparing(self) -> Future[int] | None:
        return self._unseen

    def add(self, waiter: str, digest: str, sequence: Sequence | None = None) -> None:
        """Sets the sequence's `adapter_slot`, now or later. Without one, it answers an `Ack`."""
        self._digests[waiter] = digest
        if digest in self._held and not (sequence and digest in self._leaving):
            self._grant(waiter, digest, sequence)
            return
        if digest not in self._wanted:
            self._wanted[digest] = _Wanted(next(self._tickets))
        self._wanted[digest].waiters[waiter] = sequence
        self._changed = True

    def forget(self, waiter: str) -> None:
        """A job has ended, or a check is no longer wanted. An unknown id is ignored."""
        if (digest := self._digests.pop(waiter, None)) is None:
            return
        self._changed |= bool(self._wanted)
        if (held := self._held.get(digest)) and waiter in held.users:
            held.users.remove(waiter)
            self._held.move_to_end(digest)
            return
        wanted = self._wanted[digest]
        del wanted.waiters[waiter]
        if wanted.asked == waiter:
            wanted.asked = None
            self._requests.pop(digest, None)
        if not (wanted.waiters or wanted.prepared):
            self._close(digest)

    def receive(self, content: AdapterContent) -> None:
        wanted = self._wanted.get(content.adapter)
        if not wanted or wanted.snapshot is not None or wanted.prepared:
            return
        self._changed = True
        if content.snapshot is not None:
            wanted.snapshot = content.snapshot
        elif wanted.asked:
            # The other waiters may be another router's, so each is asked about in turn.
            self._fail(wanted.asked, content.error or EngineError("The adapter was not sent."))

    def advance(self, in_flight: Collection[int]) -> list[tuple[str, InstepError]]:
        """`in_flight` has the slots that running steps name. Returns the jobs that have failed."""
        self._changed = False
        while self._advance_next(in_flight):
            pass
        absent = (entry for entry in self._wanted.items() if entry[0] not in self._held)
        for digest, wanted in islice(absent, MAX_FETCHES):
            if wanted.asked is None and wanted.snapshot is None and not wanted.prepared:
                wanted.asked = self._requests[digest] = next(iter(wanted.waiters))
        failed, self._failed = self._failed, []
        return failed

    def take_requests(self) -> dict[str, str]:
        """Each snapshot to ask for, and the waiter whose router has it."""
        requests, self._requests = self._requests, {}
        return requests

    def take_replies(self) -> list[Ack]:
        replies, self._replies = self._replies, []
        return replies

    def describe(self, load: Load) -> Load:
        if not (self._loads or self._wanted):
            return load
        waiters = (x for wanted in self._wanted.values() for x in wanted.waiters.values())
        return replace(
            load,
            adapters=tuple(self._held),
            adapter_bytes=self._bytes,
            awaiting_adapters=sum(sequence is not None for sequence in waiters),
            adapter_loads_total=self._loads,
            adapter_evictions_total=self._evictions,
        )

    def _advance_next(self, in_flight: Collection[int]) -> bool:
        """Returns whether the adapter whose turn it is has been installed or refused."""
        arrived = (digest for digest, x in self._wanted.items() if x.snapshot is not None)
        if (digest := self._next or next(arrived, None)) is None:
            return False
        self._next, wanted = digest, self._wanted[digest]
        if wanted.prepared and not wanted.prepared.done():
            return False
        self._unseen = None
        if wanted.prepared and (error := wanted.prepared.exception()):
            self._refuse(digest, error)
            return True
        # Its size once it is packed is known only then, and until then is taken to be the file's.
        snapshot = wanted.snapshot
        if wanted.prepared:
            size = wanted.prepared.result()
        else:
            assert snapshot is not None, "only an adapter that has arrived gets its turn"
            size = len(snapshot)
        if size > self.budget:
            advice = f"and --lora-memory allows {self.budget:,} for all together. Raise that."
            self._refuse(digest, ConfigError(f"It takes {size:,} bytes, {advice}"))
            return True
        if not self._make_room(size, in_flight):
            return False
        if snapshot is not None:
            wanted.snapshot = None
            self._unseen = wanted.prepared = self._memory.prepare(wanted.ticket, digest, snapshot)
            wanted.prepared.add_done_callback(lambda _: self.wake())
            return False
        self._held[digest] = _Held(wanted.ticket, self._memory.install(wanted.ticket), size)
        self._bytes += size
        self._loads += 1
        self._release(digest)
        return True

    def _make_room(self, size: int, in_flight: Collection[int]) -> bool:
        unused = [digest for digest, held in self._held.items() if not held.users]
        idle = [digest for digest in unused if self._held[digest].slot not in in_flight]
        if (evicted := self._enough(idle, size)) is None:
            used = [digest for digest, held in self._held.items() if held.users]
            self._leaving = self._leaving or set(self._enough([*unused, *used], size) or ())
            # A cancelled job's last step ends with no word to the store.
            self._changed |= len(idle) < len(unused)
            return False
        for digest in evicted:
            held = self._held.pop(digest)
            self._memory.drop(held.ticket)
            self._bytes -= held.size
            self._evictions += 1
        self._reopen()
        return True

    def _enough(self, candidates: list[str], size: int) -> list[str] | None:
        """The first few whose eviction makes room, or None if all of them do not."""
        free, taken = self.budget - self._bytes, 0
        while free < size or len(self._held) - taken >= self.max_adapters:
            if taken == len(candidates):
                return None
            free += self._held[candidates[taken]].size
            taken += 1
        return candidates[:taken]

    def _reopen(self) -> None:
        """Those that were to leave, and need not, take their jobs again."""
        leaving, self._leaving = self._leaving, set()
        for digest in leaving & self._held.keys() & self._wanted.keys():
            self._release(digest)

    def _release(self, digest: str) -> None:
        for waiter, sequence in self._close(digest).waiters.items():
            self._grant(waiter, digest, sequence)

    def _close(self, digest: str) -> _Wanted:
        self._requests.pop(digest, None)
        wanted = self._wanted.pop(digest)
        if digest == self._next:
            self._next = None
            self._reopen()
        return wanted

    def _grant(self, waiter: str, digest: str, sequence: Sequence | None) -> None:
        self._held.move_to_end(digest)
        if sequence:
            sequence.adapter_slot = self._held[digest].slot
            self._held[digest].users.add(waiter)
        else:
            del self._digests[waiter]
            self._replies.append(Ack(waiter))

    def _refuse(self, digest: str, cause: BaseException) -> None:
        error: InstepError
        if isinstance(cause, ConfigError):
            error = InvalidRequestError(f"The adapter is refused. {cause}", "model")
        else:
            _log.error("An adapter failed to load", exc_info=cause)
            error = EngineError(f"The adapter failed to load: {type(cause).__name__}: {cause}")
        wanted = self._wanted[digest]
        for waiter in list(wanted.waiters):
            self._fail(waiter, error)
        if wanted.prepared:
            self._memory.drop(self._close(digest).ticket)

    def _fail(self, waiter: str, error: InstepError) -> None:
        if self._wanted[self._digests[waiter]].waiters[waiter]:
            self._failed.append((waiter, error))
        else:
            self._replies.append(Ack(waiter, error=error))
        self.forget(waiter)
