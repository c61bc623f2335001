"""A running worker's KV transfer: the deciding half joined to threads, stores and peers."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from instep_core.kv_messages import BlockOffer, BlockQuery
from instep_core.peers import BlockData, Peers
from instep_workers.engine.engine import Engine
from instep_workers.kv_cache.storage import pages_for
from instep_workers.kv_stores.store import BlockStore
from instep_workers.kv_transfer.copier import ThreadedCopier
from instep_workers.kv_transfer.loader import ASK_SECONDS
from instep_workers.kv_transfer.memory import BlockMemory
from instep_workers.kv_transfer.offers import MAX_QUESTIONS
from instep_workers.kv_transfer.prefault import Prefaulter
from instep_workers.kv_transfer.transfer import Transfer

_log = logging.getLogger(__name__)

FLUSH_SECONDS = 20.0
"""How long a clean stop waits for the tiers."""


def block_scope(engine_id: str, memory: BlockMemory) -> str:
    return engine_id + memory.format.layout_id


def _is_busy(engine: Engine) -> bool:
    return bool(engine.scheduler.running or engine.scheduler.waiting)


class Exchange(Transfer):
    """A `Transfer` with real copies. Peers call `offer_blocks` and `read_blocks`, on any thread."""

    def __init__(
        self,
        engine: Engine,
        memory: BlockMemory,
        scope: str,
        stores: Sequence[BlockStore] = (),
        peers: Peers | None = None,
        *,
        always_load: bool = False,
        prefault: bool = False,
    ) -> None:
        """`prefault` keeps a CPU's memory ready for a load of one context."""
        self.wake: Callable[[], None] = lambda: None
        """Called from any thread when the engine should step."""
        self._news = threading.Event()
        self._threads = ThreadedCopier(memory, stores, peers, self._notify)
        self._queries: deque[tuple[BlockQuery, Future[BlockOffer]]] = deque()
        self._serving = threading.Lock()
        self._prefaulter = None
        if prefault and (rows := memory.host_pages) is not None:
            storage = engine.storage
            pages = pages_for(engine.limits.max_context) * len(storage.windows)
            self._prefaulter = Prefaulter(rows, storage.pages, pages, lambda: _is_busy(engine))
        super().__init__(
            engine,
            memory.format,
            scope,
            stores,
            self._threads,
            time.monotonic,
            has_peers=peers is not None,
            always_load=always_load,
        )

    @property
    def due(self) -> bool:
        return bool(self._queries) or super().due

    def offer_blocks(self, query: BlockQuery) -> BlockOffer:
        """Raises TimeoutError if the engine does not get to it."""
        if len(self._queries) >= MAX_QUESTIONS:
            return BlockOffer()
        answer: Future[BlockOffer] = Future()
        self._queries.append((query, answer))
        self._notify()
        return answer.result(ASK_SECONDS)

    def read_blocks(self, keys: Sequence[bytes]) -> list[BlockData | None]:
        """Blocks that were offered. One that has been evicted since is None."""
        if self._prefaulter:
            self._prefaulter.pause()
        began = time.monotonic()
        blocks = list(self._threads.read([(key, self.offers.origin(key)) for key in keys]))
        if meter := self.meters.get("peer"):
            with self._serving:
                meter.saved_bytes += sum(len(data) for data in blocks if data is not None)
                meter.save_seconds += time.monotonic() - began
        return blocks

    def collect(self) -> None:
        self._news.clear()
        super().collect()
        self._take_queries()

    def dispatch(self) -> None:
        super().dispatch()
        self._take_queries()
        if self._prefaulter:
            self._prefaulter.top_up()

    def wait(self, seconds: float) -> None:
        """Until the engine should step, for callers that set no `wake`."""
        if not self.due:
            self._news.wait(min(seconds, self.deadline - time.monotonic()))

    def close(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while self.copying:
            if (left := deadline - time.monotonic()) <= 0:
                _log.warning("Stopped before the KV cache was saved, after %g s", FLUSH_SECONDS)
                break
            self.wait(left)
            self.collect()
            self.dispatch()
        super().close()

    def _take_queries(self) -> None:
        while self._queries:
            query, answer = self._queries.popleft()
            self.offers.ask(query, answer.set_result)

    def _notify(self) -> None:
        self._news.set()
        self.wake()
