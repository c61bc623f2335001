"""KV events: which prefixes the cache has gained and lost, for cache-aware routing."""

from collections import Counter

from instep_core.prefixes import is_reported_length
from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_cache.prefix_tree import Node
from instep_workers.kv_cache.storage import first_live_page


class KvEvents:
    """The prefix hashes that routers should know of, and the changes since they were last told.

    Only some lengths are reported. A hash is listed while a sequence could start from its prefix,
    or from a snapshot just past it.
    """

    def __init__(self) -> None:
        self._references: Counter[int] = Counter()
        self._changes: dict[int, bool] = {}

    def take(self) -> dict[int, bool]:
        """Whether each hash is listed now, for those that have changed since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def lacks(self, node: Node) -> bool:
        return (
            is_reported_length(node.depth)
            and node.name is not None
            and node.name not in self._references
        )

    def add(self, node: Node) -> None:
        """Adds a reference to the longest reported prefix up to `node`."""
        if (name := reported_hash(node)) is not None:
            self._references[name] += 1
            if self._references[name] == 1:
                self._note(name, listed=True)

    def remove(self, node: Node) -> None:
        if (name := reported_hash(node)) is not None and name in self._references:
            self._references[name] -= 1
            if not self._references[name]:
                del self._references[name]
                self._note(name, listed=False)

    def remove_readers(self, lost: Node, group: int, window: int | None) -> None:
        """Removes the prefixes from which a sequence would read the page that `lost` had."""
        nodes = [lost] if self._references else []
        while nodes:
            node = nodes.pop()
            if first_live_page(node.depth * PAGE_TOKENS, window) >= lost.depth:
                continue
            if is_reported_length(node.depth):
                self.remove(node)
            # What lies behind another gap was removed when that one opened.
            nodes += (child for child in node.children.values() if child.pages[group] != NO_SLOT)

    def clear(self) -> None:
        for name in self._references:
            self._note(name, listed=False)
        self._references.clear()

    def _note(self, name: int, *, listed: bool) -> None:
        # Opposite changes cancel, which bounds them even if nobody takes them.
        if self._changes.pop(name, None) is None:
            self._changes[name] = listed


def reported_hash(node: Node) -> int | None:
    """That of the longest reported prefix up to `node`."""
    while node.depth > 0 and node.parent and not is_reported_length(node.depth):
        node = node.parent
    return node.name if node.depth > 0 else None
