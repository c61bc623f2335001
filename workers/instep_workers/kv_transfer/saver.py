"""Writes blocks through to the tiers as the prefix cache gains them."""

from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from instep_core.kv_messages import BlockSource, Tier
from instep_core.prefixes import is_reported_length
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_cache.events import reported_hash
from instep_workers.kv_cache.prefix_tree import Key, Node
from instep_workers.kv_cache.table import PositionTable
from instep_workers.kv_stores.store import BlockStore
from instep_workers.kv_transfer.blocks import BLOCK_TOKENS, STATE, Block, BlockNames
from instep_workers.kv_transfer.finder import Holdings
from instep_workers.kv_transfer.meters import Meter
from instep_workers.kv_transfer.tasks import BlockSave, Cached, ClearTask, Copier, SaveTask

MAX_UNSAVED = 65536
"""The most blocks that may wait for one tier. The queue holds their names, not their data."""
_BLOCKS_PER_TASK = 256
_MAX_ENDED = 1024


class _Unsaved(NamedTuple):
    """A block by its place in the tree, since its last page may be replaced by a longer one."""

    block: Block
    parent: Node
    items: Key
    prefix_hash: int | None
    since: float


@dataclass(slots=True)
class _Noted:
    """How much of one sequence has been queued."""

    names: BlockNames
    since: float
    whole: int = 0
    keys: list[bytes] = field(default_factory=list)
    tails: list[int] = field(default_factory=list)
    """The lengths of snapshots whose last page the cache has yet to be given."""


class Saver:
    """A queue of unsaved blocks for each tier, with one task at a time. It observes the cache."""

    def __init__(
        self,
        holdings: Holdings,
        copier: Copier,
        meters: Mapping[BlockSource, Meter],
        clock: Callable[[], float],
    ) -> None:
        self._holdings, self._copier, self._meters = holdings, copier, meters
        self._clock = clock
        self._noted: WeakKeyDictionary[PositionTable, _Noted] = WeakKeyDictionary()
        self._queues: dict[Tier, OrderedDict[bytes, _Unsaved]] = {
            store.tier: OrderedDict() for store in holdings.stores
        }
        self._saving: dict[Tier, SaveTask] = {}
        self._taken: dict[BlockSave, _Unsaved] = {}
        """The blocks of those tasks."""
        self._ended: dict[Tier, deque[list[bytes]]] = {
            tier: deque(maxlen=_MAX_ENDED) for tier in self._queues
        }
        """The keys of sequences that ended before all of their blocks were saved."""
        self._clearing: dict[Tier, ClearTask] = {}

    @property
    def clearing(self) -> bool:
        return bool(self._clearing)

    @property
    def active(self) -> bool:
        return bool(self._saving or self._clearing) or self.ready

    @property
    def ready(self) -> bool:
        """Whether `start` has anything to do."""
        return any(queue and self._is_free(tier) for tier, queue in self._queues.items())

    def kept_pages(self, table: PositionTable, length: int, *, last: bool) -> None:
        if (noted := self._noted_of(table)) is None:
            return
        while noted.whole + BLOCK_TOKENS <= length:
            noted.whole += BLOCK_TOKENS
            self._note_pages(table, noted, noted.whole)
        while noted.tails and noted.tails[0] <= length:
            self._note_pages(table, noted, noted.tails.pop(0))
        if not last:
            return
        # A hybrid model resumes only at a snapshot, whose partial block is queued with it.
        if length > noted.whole and not self._holdings.format.state_bytes:
            self._note_pages(table, noted, length)
        # The first blocks are touched last, so that a prefix is evicted after what follows it.
        keys = noted.keys[::-1]
        for store in self._holdings.stores:
            store.touch(keys)
            if self._queues[store.tier] or store.tier in self._saving:
                self._ended[store.tier].append(keys)

    def kept_snapshot(self, table: PositionTable, length: int) -> None:
        if (noted := self._noted_of(table)) is None:
            return
        self._note(table, noted, Block(STATE, length))
        if length % BLOCK_TOKENS:
            noted.tails.append(length)

    def start(self) -> None:
        for store in self._holdings.stores:
            if self._is_free(store.tier) and (blocks := self._next_blocks(store)):
                task = self._saving[store.tier] = SaveTask(store.tier, blocks)
                self._copier.start(task)

    def finish(self, task: SaveTask | ClearTask) -> None:
        if isinstance(task, ClearTask):
            if self._clearing.get(task.tier) is task:
                del self._clearing[task.tier]
                if task.cleared:
                    self._holdings.unusable.discard(task.tier)
            return
        meter, queue = self._meters[task.tier], self._queues[task.tier]
        meter.saved_bytes += sum(block.saved_bytes for block in task.blocks)
        meter.save_seconds += task.seconds
        if self._saving.get(task.tier) is not task:
            return
        del self._saving[task.tier]
        for block in task.blocks:
            unsaved = self._taken.pop(block)
            if block.saved_bytes:
                continue
            if isinstance(block.origin, Cached) and not block.origin.intact():
                # The cache may only have replaced its last page by a fuller one, so try again.
                queue[block.key] = unsaved
            else:
                meter.failures["unsaved"] += 1
        store = next(store for store in self._holdings.stores if store.tier == task.tier)
        while not queue and (ended := self._ended[task.tier]):
            store.touch(ended.popleft())

    def clear(self) -> None:
        """A tier is neither read nor written until it is empty, so no old block comes back."""
        self._taken.clear()
        for tier, queue in self._queues.items():
            queue.clear()
            if saving := self._saving.pop(tier, None):
                self._copier.abandon(saving)
            self._holdings.unusable.add(tier)
            task = self._clearing[tier] = ClearTask(tier)
            self._copier.start(task)

    def _is_free(self, tier: Tier) -> bool:
        return tier not in self._saving and tier not in self._holdings.unusable

    def _noted_of(self, table: PositionTable) -> _Noted | None:
        if not self._holdings.cache.is_current(table):
            return None
        if (noted := self._noted.get(table)) is None:
            noted = self._noted[table] = _Noted(self._holdings.names(table), self._clock())
        return noted

    def _note_pages(self, table: PositionTable, noted: _Noted, end: int) -> None:
        for part in range(len(self._holdings.format.parts)):
            self._note(table, noted, Block(part, end))

    def _note(self, table: PositionTable, noted: _Noted, block: Block) -> None:
        holdings, key = self._holdings, noted.names.key(block)
        noted.keys.append(key)
        lacking = [
            store.tier
            for store in holdings.stores
            if store.tier in holdings.unusable or not store.has(key)
        ]
        if not lacking or (parent := self._node_at(table, block.start)) is None:
            return
        items = tuple(table.items[block.start : block.end])
        if not (holdings.cached(block, parent, items) or holdings.tier_of(key)):
            return  # It lay behind the window of a sequence that started from a hit.
        unsaved = _Unsaved(block, parent, items, self._prefix_hash(table, block), noted.since)
        for tier in lacking:
            queue = self._queues[tier]
            queue[key] = unsaved
            if len(queue) > MAX_UNSAVED:
                queue.popitem(last=False)
                self._meters[tier].failures["unsaved"] += 1

    def _node_at(self, table: PositionTable, length: int) -> Node | None:
        if not (pages := length // PAGE_TOKENS):
            return self._holdings.cache.tree.children.get(table.namespace)
        return table.kept_path[pages - 1] if pages <= len(table.kept_path) else None

    def _prefix_hash(self, table: PositionTable, block: Block) -> int | None:
        """Routers are told of the prefixes that `KvEvents` would list."""
        if self._holdings.format.state_bytes:
            node = self._node_at(table, block.end - 1) if block.part == STATE else None
        else:
            whole = block.part == 0 and block.end % BLOCK_TOKENS == 0
            listed = whole and is_reported_length(block.end // PAGE_TOKENS)
            node = self._node_at(table, block.end) if listed else None
        return reported_hash(node) if node else None

    def _next_blocks(self, store: BlockStore) -> list[BlockSave]:
        holdings, queue = self._holdings, self._queues[store.tier]
        blocks: list[BlockSave] = []
        while queue and len(blocks) < _BLOCKS_PER_TASK:
            key, unsaved = queue.popitem(last=False)
            block, parent, items, prefix_hash, since = unsaved
            if store.has(key):
                continue
            # Prefer the host tier's copy: it is already assembled, and is evicted later.
            tier = holdings.tier_of(key)
            origin = tier if tier == "host" else holdings.cached(block, parent, items) or tier
            if origin:
                blocks.append(BlockSave(key, origin, prefix_hash, since))
                self._taken[blocks[-1]] = unsaved
            else:
                self._meters[store.tier].failures["unsaved"] += 1
        return blocks
