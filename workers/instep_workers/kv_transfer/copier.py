"""Copies blocks between the device, the tiers and peers, on threads beside the engine's."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from instep_core.kv_messages import BlockFailure, BlockSource
from instep_core.peers import BlockData, Peers
from instep_workers.kv_stores.store import BlockStore
from instep_workers.kv_transfer import envelope
from instep_workers.kv_transfer.lanes import Lane
from instep_workers.kv_transfer.loader import ASK_SECONDS
from instep_workers.kv_transfer.memory import BlockMemory
from instep_workers.kv_transfer.tasks import (
    AskTask,
    BlockLoad,
    Cached,
    ClearTask,
    Copier,
    LoadTask,
    Origin,
    SaveTask,
    Task,
    next_stamp,
)

_log = logging.getLogger(__name__)

_LOAD_THREADS = 4
_ASK_THREADS = 32
_FETCH_BYTES = 16 * 2**20
_FETCH_SECONDS = 30.0
_LOG_SECONDS = 60.0


@dataclass(slots=True)
class _Run:
    """A task that has not been handed back."""

    left: int
    """Its pieces of work that have not ended."""
    began: float = field(default_factory=time.monotonic)
    writing: int = 0
    abandoned: bool = False
    stamp: int = field(default_factory=next_stamp)


class ThreadedCopier(Copier):
    """Each source has threads of its own, so that one that hangs holds up no other."""

    def __init__(
        self,
        memory: BlockMemory,
        stores: Sequence[BlockStore],
        peers: Peers | None,
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called, from any thread, when a task has finished."""
        self._memory, self._peers, self._wake = memory, peers, wake
        self._stores: dict[BlockSource, BlockStore] = {store.tier: store for store in stores}
        self._loads = {s: Lane(f"kv-{s}-load", _LOAD_THREADS) for s in (*self._stores, "peer")}
        self._saves = {tier: Lane(f"kv-{tier}-save", 1) for tier in self._stores}
        self._asks = Lane("kv-ask", _ASK_THREADS)
        self._lock = threading.Lock()
        self._runs: dict[Task, _Run] = {}
        self._finished: list[Task] = []
        self._settled = -1
        self._logged: dict[str, float] = {}

    @property
    def has_finished(self) -> bool:
        return bool(self._finished)

    def start(self, task: Task) -> None:
        pieces: list[tuple[Lane, Callable[[_Run], None]]]
        match task:
            case LoadTask():
                pieces = [
                    (self._loads[blocks[0].source], partial(self._load, task, blocks))
                    for blocks in _batches(task.blocks)
                ]
            case SaveTask():
                pieces = [(self._saves[task.tier], partial(self._save, task))]
            case ClearTask():
                pieces = [(self._saves[task.tier], partial(self._clear, task))]
            case AskTask():
                pieces = [(self._asks, partial(self._ask, task))]
        run = self._runs[task] = _Run(len(pieces))
        for lane, work in pieces:
            lane.add(task, partial(self._run, task, run, work))
        self._end_if_done(task, run)

    def abandon(self, task: LoadTask | SaveTask | AskTask) -> None:
        with self._lock:
            if (run := self._runs.get(task)) is None:
                return
            run.abandoned = True
        for lane in (*self._loads.values(), *self._saves.values(), self._asks):
            lane.remove(task)
        self._end_if_done(task, run)

    def take_finished(self) -> list[Task]:
        with self._lock:
            finished, self._finished = self._finished, []
        return finished

    def read(self, blocks: Sequence[tuple[bytes, Origin | None]]) -> Iterator[BlockData | None]:
        """This worker's copies of some blocks, one at a time. Safe from any thread."""
        self._settle(max((at.stamp for _, at in blocks if isinstance(at, Cached)), default=-1))
        for key, origin in blocks:
            data = None
            with self._surviving("read a block"):
                if isinstance(origin, Cached):
                    data = self._gather(key, origin)
                elif origin:
                    data = self._stores[origin].load(key)
                    if data is not None and envelope.payload_of(data, key) is None:
                        data = None
                        self._stores[origin].discard(key)
            yield data

    def _settle(self, stamp: int) -> None:
        """Waits for the steps that were started before `stamp`, unless another copy has."""
        if stamp > self._settled:
            now = next_stamp()
            self._memory.settle()
            self._settled = max(self._settled, now)

    def _gather(self, key: bytes, cached: Cached) -> BlockData | None:
        if not cached.intact():
            return None
        rows = cached.rows
        data, payload = envelope.blank(len(rows.numbers) * self._memory.record_bytes(rows.part))
        self._memory.gather(rows, payload)
        if not cached.intact():
            return None
        envelope.seal(data, key)
        return data

    def _run(self, task: Task, run: _Run, work: Callable[[_Run], None]) -> None:
        with self._surviving("copy blocks"):
            work(run)
        with self._lock:
            run.left -= 1
        self._end_if_done(task, run)

    def _end_if_done(self, task: Task, run: _Run) -> None:
        with self._lock:
            done = not run.left or (run.abandoned and not run.writing)
            if not done or self._runs.pop(task, None) is None:
                return
            if isinstance(task, LoadTask | SaveTask):
                task.seconds = time.monotonic() - run.began
            self._finished.append(task)
        self._wake()

    def _load(self, task: LoadTask, blocks: list[BlockLoad], run: _Run) -> None:
        found: Sequence[BlockData | None] = [None] * len(blocks)
        store = self._stores.get(blocks[0].source)
        with self._surviving(f"load from the {blocks[0].source}"):
            if store:
                found = [store.load(block.key) for block in blocks]
            elif self._peers:
                keys = [block.key for block in blocks]
                found = self._peers.read_blocks(task.peer, keys, _FETCH_SECONDS)
        # A step that is still running may write to pages that its sequence has given back.
        self._settle(run.stamp)
        for block, data in zip(blocks, found, strict=True):
            failure: BlockFailure | None = "missing"
            payload = None if data is None else envelope.payload_of(data, block.key)
            if payload is not None and len(payload) >= block.size:
                failure = None
            elif data is not None and payload is None:
                failure = "damaged"
                if store:
                    with self._surviving("discard a damaged block"):
                        store.discard(block.key)
            with self._lock:
                if run.abandoned:
                    return
                run.writing += 1
            try:
                if payload is not None and failure is None:
                    self._memory.scatter(block.rows, payload[len(payload) - block.size :])
                block.failure = failure
            finally:
                with self._lock:
                    run.writing -= 1

    def _save(self, task: SaveTask, run: _Run) -> None:
        copies = self.read([(block.key, block.origin) for block in task.blocks])
        for block, data in zip(task.blocks, copies, strict=True):
            if run.abandoned:
                return
            if data is not None:
                with self._surviving(f"save to the {task.tier}"):
                    self._stores[task.tier].save(block.key, data, block.prefix_hash, block.since)
                    block.saved_bytes = len(data)

    def _clear(self, task: ClearTask, _: _Run) -> None:
        self._stores[task.tier].clear()
        task.cleared = True

    def _ask(self, task: AskTask, _: _Run) -> None:
        assert self._peers is not None
        with self._surviving("ask a peer"):
            task.offer = self._peers.offer_blocks(task.peer, task.query, ASK_SECONDS)

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """Swallows a failure, which only costs cache hits.

        Logging is rate-limited, since a full disk fails every save.
        """
        try:
            yield
        except Exception as error:
            if (now := time.monotonic()) >= self._logged.get(what, now):
                self._logged[what] = now + _LOG_SECONDS
                _log.warning("The KV cache could not %s: %s: %s", what, type(error).__name__, error)


def _batches(blocks: Sequence[BlockLoad]) -> Iterator[list[BlockLoad]]:
    """A tier's blocks one by one, and a peer's in batches that are worth a call."""
    batch: list[BlockLoad] = []
    for block in blocks:
        if block.source != "peer":
            yield [block]
            continue
        if batch and block.size + sum(other.size for other in batch) > _FETCH_BYTES:
            yield batch
            batch = []
        batch.append(block)
    if batch:
        yield batch
