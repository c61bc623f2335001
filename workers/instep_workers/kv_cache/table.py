"""The position table: a sequence's tokens and its block table, which only it may change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_kernels.noise import MASK, items_hash
from instep_workers.kv_cache.grids import ImageGrid
from instep_workers.kv_cache.prefix_tree import Key, Node
from instep_workers.kv_cache.storage import Storage, first_live_page, pages_for


@dataclass(frozen=True, slots=True)
class Prefix:
    """Computed items that a table can start from. It holds no references: use it at once."""

    length: int
    pages: Sequence[Sequence[int]]
    state: int = NO_SLOT


class PositionTable:
    """A sequence's items, how many are computed, and where the results are stored.

    An item is a token id, or an image's hash at each of that image's positions.
    `committed <= scheduled <= len(items)`. Other modules read the attributes and never set them.
    """

    def __init__(
        self,
        storage: Storage,
        items: Iterable[int] = (),
        *,
        unbroken: Iterable[range] = (),
        grids: Iterable[ImageGrid] = (),
        namespace: Key = (0,),
    ) -> None:
        self._storage = storage
        self.items = list(items)
        self.unbroken = list(unbroken)
        """Runs with bidirectional attention (images). No step or cached prefix ends inside one."""
        self.grids = tuple(grids)
        """The images that move rotary positions, in a model with M-RoPE."""
        self.namespace = namespace
        """Tables share cached prefixes only within one."""
        self.drafted = 0
        """How many of the last items are draft tokens that the scheduled step will verify."""
        self.pending: int | None = None
        """If a running step is still sampling the last item: its index in that step's samples."""
        self.committed = 0
        self.scheduled = 0
        self._later_steps: list[int] = []
        """Where each scheduled step but the oldest starts."""
        self.pages: list[list[int]] = [[] for _ in storage.windows]
        """For each group, the page of each run of 16 positions; NO_SLOT behind its window."""
        self.state = NO_SLOT
        """The slot with the recurrent state after `committed` items."""
        self.state_writes: dict[int, int] = {}
        """The slots that scheduled steps write, by how many items each will cover."""
        self.kept_path: list[Node] = []
        """The prefix cache's node for each whole page that it has seen, to save walking again."""
        self._hashed = 0
        self._hash = 0
        """`items_hash` of the first `_hashed` items."""

    def __len__(self) -> int:
        return len(self.items)

    @property
    def unscheduled(self) -> int:
        return len(self.items) - self.scheduled

    @property
    def step_end(self) -> int:
        """Where the oldest scheduled step ends."""
        return self._later_steps[0] if self._later_steps else self.scheduled

    @property
    def step_start(self) -> int:
        """Where the newest scheduled step starts."""
        return self._later_steps[-1] if self._later_steps else self.committed

    @property
    def known(self) -> int:
        return len(self.items) - (self.pending is not None)

    def prefix_hash(self, length: int) -> int:
        """The hash of the first `length` items, for the sampler's noise. None may be pending."""
        assert length <= self.known
        if length > self._hashed:
            self._hash += items_hash(self.items[self._hashed : length], self._hashed)
        elif length < self._hashed:
            self._hash -= items_hash(self.items[length : self._hashed], length)
        self._hashed, self._hash = length, self._hash & MASK
        return self._hash

    def run_around(self, length: int) -> range | None:
        """The unbroken run that a cut after `length` items would break."""
        for run in self.unbroken:
            if run.start < length < run.stop:
                return run
        return None

    def append(self, items: Iterable[int]) -> None:
        """The first of them takes the place of a pending token."""
        assert not self.drafted
        self.items[self.known :] = items
        self.pending = None

    def append_pending(self, sample_index: int) -> None:
        """Appends a placeholder for a token that a running step is still sampling."""
        assert self.committed < self.scheduled == self.known == len(self.items)
        self.append([0])
        self.pending = sample_index

    def start_from(self, prefix: Prefix) -> None:
        """Shares what was computed elsewhere for this table's first items."""
        assert self.scheduled == 0 and prefix.length <= len(self.items)
        self.pages = [list(group) for group in prefix.pages]
        for group in self.pages:
            for page in group:
                if page != NO_SLOT:
                    self._storage.pages.hold(page)
        self.state = prefix.state
        if self._storage.slots and self.state != NO_SLOT:
            self._storage.slots.hold(self.state)
        self.committed = self.scheduled = prefix.length

    def pages_wanted(self, count: int) -> int:
        """How many pages `schedule(count)` takes from the pool."""
        fresh = pages_for(self.scheduled + count) - pages_for(self.scheduled)
        return fresh * len(self.pages) + len(self._groups_with_shared_tail())

    def schedule(self, count: int, snapshots: Sequence[int] = ()) -> bool:
        """Finds private storage for the next `count` items, as one more step.

        Recurrent state is saved at the step's end, and at each length in `snapshots`, which rise
        and lie before it. Returns False, and changes nothing, if the pools have no room.
        """
        start, pool, slots = self.scheduled, self._storage.pages, self._storage.slots
        assert not self.drafted and 0 < count <= len(self.items) - start
        if slots and slots.available <= len(snapshots):
            return False
        # Most decoding steps write to a last page that is private already.
        in_place = count <= -start % PAGE_TOKENS
        for group in self.pages:
            in_place = in_place and pool.is_private(group[-1])
        if not (in_place or self._allocate_pages(count)):
            return False
        if start > self.committed:
            self._later_steps.append(start)
        self.scheduled = start + count
        if slots:
            for length in snapshots:
                self.state_writes[length] = slots.allocate()
            self.state_writes[self.scheduled] = slots.allocate()
        return True

    def schedule_draft(self, token: int) -> bool:
        """Adds a draft token to the end of the scheduled step, if there is room for it."""
        assert self.committed < self.scheduled == len(self.items)
        slots = self._storage.slots
        if (slots and not slots.available) or not self._allocate_pages(1):
            return False
        self.items.append(token)
        self.drafted += 1
        self.scheduled += 1
        if slots:
            self.state_writes[self.scheduled] = slots.allocate()
        return True

    def reject_drafts(self, count: int) -> None:
        """Takes the last draft tokens out of the step. Its state before each of them was saved."""
        assert 0 <= count <= self.drafted
        self.drafted -= count
        self._drop_items(len(self.items) - count)
        self._unschedule(self.scheduled - count)

    def commit(self) -> None:
        """Records that the oldest scheduled step has finished."""
        self.committed, self.drafted = self.step_end, 0
        del self._later_steps[:1]
        if self.state_writes:
            self._replace_state(self.state_writes.pop(self.committed))
            self._release_state_writes(range(self.committed))
        for group, window in zip(self.pages, self._storage.windows, strict=True):
            index = first_live_page(self.committed, window) - 1 if window else -1
            while index >= 0 and group[index] != NO_SLOT:
                self._storage.pages.release(group[index])
                group[index] = NO_SLOT
                index -= 1

    def abort(self) -> None:
        """Records that the scheduled steps failed or never ran."""
        self.reject_drafts(self.drafted)
        self._unschedule(self.committed)
        self._later_steps.clear()
        self.append(())

    def release(self) -> None:
        """Gives back all storage. The items stay."""
        self.abort()
        self._replace_state(NO_SLOT)
        self._unschedule(0)
        self.committed = 0
        self.kept_path.clear()

    def share_page(self, group: int, index: int, page: int) -> None:
        """Swaps a finished page for one with the same contents, so that one copy is stored."""
        own, self.pages[group][index] = self.pages[group][index], page
        self._storage.pages.hold(page)
        self._storage.pages.release(own)

    def _drop_items(self, length: int) -> None:
        if length < self._hashed:
            self.prefix_hash(length)
        del self.items[length:]

    def _groups_with_shared_tail(self) -> list[list[int]]:
        if self.scheduled % PAGE_TOKENS == 0:
            return []
        return [group for group in self.pages if not self._storage.pages.is_private(group[-1])]

    def _allocate_pages(self, count: int) -> bool:
        """Gives the next `count` items private pages, copying a shared last page first."""
        pool = self._storage.pages
        if self.pages_wanted(count) > pool.available:
            return False
        for group in self._groups_with_shared_tail():
            shared, group[-1] = group[-1], pool.allocate()
            self._storage.copy_page(shared, group[-1])
            pool.release(shared)
        for group in self.pages:
            while len(group) < pages_for(self.scheduled + count):
                group.append(pool.allocate())
        return True

    def _unschedule(self, length: int) -> None:
        self._release_state_writes(range(length + 1, self.scheduled + 1))
        # Last pages first: they are evicted in this order, and a prefix outlives what follows it.
        for _ in range(pages_for(self.scheduled) - pages_for(length)):
            for group in self.pages:
                if (page := group.pop()) != NO_SLOT:
                    self._storage.pages.release(page)
        self.scheduled = length

    def _replace_state(self, slot: int) -> None:
        if self._storage.slots and self.state != NO_SLOT:
            self._storage.slots.release(self.state)
        self.state = slot

    def _release_state_writes(self, lengths: range) -> None:
        if slots := self._storage.slots:
            for length in [length for length in self.state_writes if length in lengths]:
                slots.release(self.state_writes.pop(length))
