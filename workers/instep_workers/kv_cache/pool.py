"""Reference-counted pages, or recurrent slots, by number."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class Pool:
    """An allocator of pages or slots, with reference counts and LRU eviction.

    An entry is held by position tables, kept by the prefix cache, both, or free. One that is only
    kept is idle, and is evicted when room is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._on_evict: dict[int, Callable[[], None]] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._freed: list[int] = []
        self.touched = 0
        """How many entries have ever been allocated. The memory of the rest is untouched."""

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def kept(self) -> int:
        return len(self._on_evict)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self.held

    def holders(self, entry: int) -> int:
        return self._holders.get(entry, 0)

    def is_kept(self, entry: int) -> bool:
        return entry in self._on_evict

    def is_private(self, entry: int) -> bool:
        """Whether one table holds it and nothing else can read it, so that it may be written."""
        return self._holders.get(entry) == 1 and entry not in self._on_evict

    def allocate(self) -> int:
        """A private entry. The caller has checked `available`."""
        # Freed entries go first, so that memory is touched only when all before it is in use.
        if not self._freed:
            if self.touched < self.size:
                self._freed.append(self.touched)
                self.touched += 1
            else:
                self.evict()
        entry = self._freed.pop()
        self._holders[entry] = 1
        return entry

    def hold(self, entry: int) -> None:
        self._idle.pop(entry, None)
        self._holders[entry] = self.holders(entry) + 1

    def release(self, entry: int) -> None:
        self._holders[entry] -= 1
        if self._holders[entry] == 0:
            del self._holders[entry]
            if entry in self._on_evict:
                self._idle[entry] = None
            else:
                self._freed.append(entry)

    def keep(self, entry: int, on_evict: Callable[[], None]) -> None:
        """Keeps a held entry after its release, until `forget` or an eviction."""
        self._on_evict[entry] = on_evict

    def watch(self, entries: Iterable[int]) -> Callable[[], bool]:
        """A test, safe from any thread, of whether these kept entries have been kept ever since."""
        keepers = [(entry, self._on_evict[entry]) for entry in entries]
        # Each `keep` brings a callback of its own.
        return lambda: all(self._on_evict.get(entry) is keeper for entry, keeper in keepers)

    def forget(self, entry: int) -> None:
        del self._on_evict[entry]
        if entry in self._idle:
            del self._idle[entry]
            self._freed.append(entry)

    def evict(self) -> None:
        """Stops keeping one entry: the longest idle, or else the first that was kept."""
        entry = next(iter(self._idle or self._on_evict))
        on_evict = self._on_evict[entry]
        self.forget(entry)
        on_evict()

    def leaked(self) -> int:
        """Entries that are neither held, kept nor free. Always zero."""
        return self.touched - len(self._freed) - self.held - self.idle
