"""One rank's LoRA adapters, which a thread of their own unpacks beside the steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from weakref import WeakKeyDictionary

from instep_core.peers import BlockData
from instep_workers.engine.adapter_store import AdapterMemory
from instep_workers.layers.adapters import AdapterSlots, PreparedAdapter
from instep_workers.loading.adapter_weights import adapter_weights
from instep_workers.loading.load import LoadedModel

# Several engines can share one model, and so its slots.
_TAKEN: WeakKeyDictionary[AdapterSlots, set[int]] = WeakKeyDictionary()


class LocalAdapters(AdapterMemory):
    """The adapters of this process's model, or of its share of one."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._model, self._files = loaded.adapters, loaded.files
        self._taken = _TAKEN.setdefault(self._model, set())
        self._prepared: dict[int, PreparedAdapter] = {}
        self._slots: dict[int, int] = {}
        self._thread = ThreadPoolExecutor(1, "instep-adapters")

    def prepare(self, ticket: int, digest: str, snapshot: BlockData) -> Future[int]:
        return self.beside_steps(lambda: self.pack(ticket, digest, snapshot))

    def beside_steps(self, work: Callable[[], int]) -> Future[int]:
        return self._thread.submit(work)

    def pack(self, ticket: int, digest: str, snapshot: BlockData) -> int:
        """`prepare` on the caller's thread."""
        prepared = self._model.prepare(adapter_weights(digest, snapshot, self._files))
        self._prepared[ticket] = prepared
        return prepared.nbytes

    def install(self, ticket: int, slot: int | None = None) -> int:
        if slot is None:
            slot = next(free for free in count() if free not in self._taken)
        self._model.install(slot, self._prepared[ticket])
        self._slots[ticket] = slot
        self._taken.add(slot)
        return slot

    def drop(self, ticket: int) -> None:
        if (slot := self._slots.pop(ticket, None)) is not None:
            self._model.drop(slot)
            self._taken.remove(slot)
        self._prepared.pop(ticket, None)
