"""Prefix caching: keeps computed pages and snapshots for later sequences that start alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from instep_core.messages import MissReason
from instep_core.prefixes import salt_hash
from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_cache.events import KvEvents
from instep_workers.kv_cache.prefix_tree import Key, Node
from instep_workers.kv_cache.storage import Storage, first_live_page, pages_for
from instep_workers.kv_cache.table import PositionTable, Prefix


@dataclass(frozen=True, slots=True)
class Match:
    """The result of a lookup."""

    prefix: Prefix
    """The longest prefix that every cache group can serve."""
    seen: int
    """How many of the items an earlier sequence had too, whether or not they can be served."""
    lost: Counter[MissReason]
    """Why the prefix is shorter than what was seen, in items."""


class CacheObserver(Protocol):
    """Is told what the prefix cache has gained."""

    def kept_pages(self, table: PositionTable, length: int, *, last: bool) -> None:
        """`last` says that a prompt or a sequence ends there."""

    def kept_snapshot(self, table: PositionTable, length: int) -> None: ...


class PrefixCache:
    """A radix tree of cached pages and recurrent snapshots. The pools choose what to evict."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # Its children are the roots of the namespaces.
        self.tree = Node(None, (), len(storage.windows))
        self._clears = 0
        self.events = KvEvents()
        self.observer: CacheObserver | None = None

    def namespace(self, cache_salt: str) -> Key:
        """Tables from before a `clear` stay in their old namespace, where no later one looks."""
        return self._clears, salt_hash(cache_salt)

    def is_current(self, table: PositionTable) -> bool:
        """Whether the table was made since the last `clear`."""
        return table.namespace[0] == self._clears

    def match(self, table: PositionTable, limit: int) -> Match:
        """Looks for the table's first `limit` items, to the token."""
        root = self.tree.children.get(table.namespace)
        path, seen = root.walk(table.items, limit) if root else ([], 0)
        length, state = seen, NO_SLOT
        lost: Counter[MissReason] = Counter()
        while True:
            reason: MissReason = "no_snapshot"
            usable = length
            if self._storage.slots:
                usable, state = self._last_snapshot(path, table, length)
            if usable == length and (run := table.run_around(length)):
                usable, reason = run.start, "inside_image"
            if usable == length:
                usable, reason = self._stored_length(path, length), "evicted"
            if usable == length:
                break
            lost[reason] += length - usable
            length = usable
        pages = []
        for group, window in enumerate(self._storage.windows):
            first = first_live_page(length, window)
            live = [node.pages[group] for node in path[first : pages_for(length)]]
            pages.append([NO_SLOT] * first + live)
        return Match(Prefix(length, pages, state), seen, lost)

    def commit(self, table: PositionTable, snapshots: Sequence[int] = ()) -> None:
        """Commits the table's step, and keeps its whole pages and its state at `snapshots`."""
        # Before the commit, which gives back pages behind a window and slots that were passed.
        self._keep_pages(table, whole := table.step_end - table.step_end % PAGE_TOKENS)
        for length in snapshots:
            self.keep_snapshot(table, length, table.state_writes[length])
        if self.observer:
            self.observer.kept_pages(table, whole, last=False)
        table.commit()

    def keep_all(self, table: PositionTable) -> None:
        """Keeps all that is committed. The table copies its last page before it writes again."""
        self._keep_pages(table, table.committed)
        if table.state != NO_SLOT:
            self.keep_snapshot(table, table.committed, table.state)
        if self.observer and table.committed:
            self.observer.kept_pages(table, table.committed, last=True)

    def clear(self) -> None:
        self._clears += 1
        self.events.clear()
        for pool in (self._storage.pages, self._storage.slots):
            while pool and pool.kept:
                pool.evict()

    def _root(self, table: PositionTable) -> Node:
        if (root := self.tree.children.get(table.namespace)) is None:
            root = self.tree.add_child(table.namespace)
            if self.is_current(table):
                root.name = table.namespace[-1]
        return root

    def _stored_length(self, path: list[Node], length: int) -> int:
        """`length` if every group has the pages to go on from there, or else the next to try."""
        for group, window in enumerate(self._storage.windows):
            for index in range(first_live_page(length, window), pages_for(length)):
                if path[index].pages[group] == NO_SLOT:
                    return index * PAGE_TOKENS
        return length

    def _snapshot_place(
        self, path: list[Node], table: PositionTable, length: int
    ) -> tuple[Node, Key]:
        whole = (length - 1) // PAGE_TOKENS
        node = path[whole - 1] if whole else self._root(table)
        return node, tuple(table.items[whole * PAGE_TOKENS : length])

    def _last_snapshot(self, path: list[Node], table: PositionTable, limit: int) -> tuple[int, int]:
        for length in range(limit, 0, -1):
            node, key = self._snapshot_place(path, table, length)
            if key in node.snapshots:
                return length, node.snapshots[key]
        return 0, NO_SLOT

    def _path_of(self, table: PositionTable) -> list[Node]:
        """The nodes of the table's first pages that are known to be kept still."""
        path = table.kept_path
        while path and path[-1].parent is None:
            path.pop()
        return path

    def _keep_pages(self, table: PositionTable, length: int) -> None:
        path = self._path_of(table)
        for index in range(len(path), pages_for(length)):
            start = index * PAGE_TOKENS
            key = tuple(table.items[start : min(start + PAGE_TOKENS, length)])
            node = self._child_for(path[-1] if path else self._root(table), key)
            if node is None:
                break
            whole = len(key) == PAGE_TOKENS
            if whole:
                path.append(node)
            for group, kept in enumerate(node.pages):
                own = table.pages[group][index]
                if own in (NO_SLOT, kept):
                    continue
                if kept == NO_SLOT:
                    if not self._storage.pages.is_kept(own):
                        node.pages[group] = own
                        self._storage.pages.keep(own, partial(self._lose_page, node, group))
                elif whole:
                    table.share_page(group, index, kept)
            if whole and not self._storage.slots and self.events.lacks(node):
                self._list_if_stored(path)
            if index == pages_for(length) - 1:
                self._prune(node)

    def _list_if_stored(self, path: list[Node]) -> None:
        length = len(path) * PAGE_TOKENS
        if self._stored_length(path, length) == length:
            self.events.add(path[-1])

    def _child_for(self, parent: Node, key: Key) -> Node | None:
        """The node for `key`, or None if a longer one covers it."""
        if key in parent.children:
            return parent.children[key]
        if closest := parent.closest_child(key):
            other, shared = closest
            if shared == len(key):
                return None
            if shared == len(other.key):
                for page in other.pages:
                    if page != NO_SLOT:
                        self._storage.pages.forget(page)
                other.remove()
        return parent.add_child(key)

    def keep_snapshot(self, table: PositionTable, length: int, slot: int) -> None:
        slots, path = self._storage.slots, self._path_of(table)
        assert slots is not None
        if slots.is_kept(slot) or len(path) < (length - 1) // PAGE_TOKENS:
            return
        node, key = self._snapshot_place(path, table, length)
        if key not in node.snapshots:
            node.snapshots[key] = slot
            self.events.add(node)
            slots.keep(slot, partial(self._lose_snapshot, node, key))
            if slots.kept > self._storage.max_snapshots:
                slots.evict()
            if self.observer:
                self.observer.kept_snapshot(table, length)

    def _lose_page(self, node: Node, group: int) -> None:
        node.pages[group] = NO_SLOT
        if not self._storage.slots:
            self.events.remove_readers(node, group, self._storage.windows[group])
        self._prune(node)

    def _lose_snapshot(self, node: Node, key: Key) -> None:
        del node.snapshots[key]
        self.events.remove(node)
        self._prune(node)

    def _prune(self, node: Node) -> None:
        """Removes the node, and each one above it, for as long as they lead to nothing."""
        slots = self._storage.slots
        while (parent := node.parent) and node.is_empty:
            node.remove()
            if slots and parent.snapshots:
                # A snapshot is of no use without the page that it falls in.
                for key in (node.key[:length] for length in range(1, len(node.key) + 1)):
                    if key in parent.snapshots and not parent.covers(key):
                        slots.forget(parent.snapshots.pop(key))
                        self.events.remove(parent)
            node = parent
