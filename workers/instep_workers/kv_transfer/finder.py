"""Finds a sequence's blocks in the prefix cache and in the tiers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from instep_core.kv_messages import Tier
from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_cache.prefix_cache import PrefixCache
from instep_workers.kv_cache.prefix_tree import Key, Node
from instep_workers.kv_cache.storage import Storage
from instep_workers.kv_cache.table import PositionTable
from instep_workers.kv_stores.store import BlockStore
from instep_workers.kv_transfer.blocks import (
    BLOCK_TOKENS,
    STATE,
    Block,
    BlockFormat,
    BlockNames,
)
from instep_workers.kv_transfer.tasks import Cached, Origin, Rows


@dataclass(frozen=True, slots=True, kw_only=True)
class Holdings:
    """Everywhere that a worker keeps blocks."""

    scope: str
    format: BlockFormat
    storage: Storage
    cache: PrefixCache
    stores: Sequence[BlockStore]
    """The fastest first."""
    unusable: set[Tier] = field(default_factory=set)
    """Tiers that a reset has yet to empty."""

    def names(self, table: PositionTable) -> BlockNames:
        return BlockNames(self.scope, table.namespace, table.items)

    def tier_of(self, key: bytes) -> Tier | None:
        for store in self.stores:
            if store.tier not in self.unusable and store.has(key):
                return store.tier
        return None

    def cached(self, block: Block, parent: Node, items: Key) -> Cached | None:
        """`parent` is the node that ends where the block starts, and `items` are the block's."""
        path, seen = parent.walk(items, len(items))
        numbers: list[tuple[int, ...]]
        if block.part == STATE:
            whole, pool = (len(items) - 1) // PAGE_TOKENS, self.storage.slots
            if pool is None or seen < whole * PAGE_TOKENS:
                return None
            snapshots = (path[whole - 1] if whole else parent).snapshots
            numbers = [(snapshots.get(items[whole * PAGE_TOKENS :], NO_SLOT),)]
        elif seen == len(items):
            pool, groups = self.storage.pages, self.format.parts[block.part].groups
            numbers = [tuple(node.pages[g] for g in groups) for node in path[-len(block.pages) :]]
        else:
            return None
        entries = [entry for row in numbers for entry in row]
        if NO_SLOT in entries:
            return None
        return Cached(Rows(block.part, tuple(numbers), block.end), pool.watch(entries))


class Finder:
    """A lookup of one sequence's blocks. It is valid until the prefix cache next changes."""

    def __init__(self, holdings: Holdings, table: PositionTable, names: BlockNames) -> None:
        self._holdings, self._table, self._names = holdings, table, names
        self._nodes: list[Node] = []
        """The node that ends at each page's start, as far as the cache has the items."""
        if root := holdings.cache.tree.children.get(table.namespace):
            path, seen = root.walk(table.items, len(table))
            self._nodes = [root, *path[: seen // PAGE_TOKENS]]

    def cached(self, block: Block) -> Cached | None:
        if (index := block.start // PAGE_TOKENS) >= len(self._nodes):
            return None
        items = tuple(self._table.items[block.start : block.end])
        return self._holdings.cached(block, self._nodes[index], items)

    def origin(self, block: Block) -> Origin | None:
        return self.cached(block) or self._holdings.tier_of(self._names.key(block))

    def whole_blocks(self, limit: int) -> int:
        """How many items, up to `limit`, have full-attention blocks with no gap."""
        length = 0
        while length + BLOCK_TOKENS <= limit and self.origin(Block(0, length + BLOCK_TOKENS)):
            length += BLOCK_TOKENS
        return length

    def longest(self, limit: int, above: int = 0) -> int:
        """The longest prefix whose blocks are all here, or zero if it gives no more than `above`.

        It may end past `limit`, since only a block's full name finds it. Pages can be cut back to
        the limit, but a snapshot cannot.
        """
        format_, table = self._holdings.format, self._table
        if limit <= above:
            return 0
        length = limit if format_.state_bytes else min(limit + -limit % BLOCK_TOKENS, len(table))
        if format_.has_full_attention:
            length = min(length, self.whole_blocks(length) + BLOCK_TOKENS - 1)
        while length > above:
            usable = min(length, limit)
            blocks = format_.blocks_for(length, usable)
            if not table.run_around(usable) and all(map(self.origin, blocks)):
                return length
            length -= 1
        return 0
