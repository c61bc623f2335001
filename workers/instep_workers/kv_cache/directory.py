"""The prefixes that a cache can serve, by the names under which routers look for them."""

from collections import Counter

from instep_core.prefixes import is_milestone
from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_cache.prefix_tree import Node
from instep_workers.kv_cache.storage import first_live_page


class Directory:
    """Lists a milestone while a sequence could start from it, or from a snapshot just past it."""

    def __init__(self) -> None:
        self._reasons: Counter[int] = Counter()
        self._changes: dict[int, bool] = {}

    def take_changes(self) -> dict[int, bool]:
        """Whether each name is listed now, for those that have changed since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def lacks(self, node: Node) -> bool:
        return is_milestone(node.depth) and node.name is not None and node.name not in self._reasons

    def add(self, node: Node) -> None:
        """Adds one reason to list the last milestone up to `node`."""
        if (name := _milestone_name(node)) is not None:
            self._reasons[name] += 1
            if self._reasons[name] == 1:
                self._note(name, listed=True)

    def remove(self, node: Node) -> None:
        if (name := _milestone_name(node)) is not None and name in self._reasons:
            self._reasons[name] -= 1
            if not self._reasons[name]:
                del self._reasons[name]
                self._note(name, listed=False)

    def remove_readers(self, lost: Node, group: int, window: int | None) -> None:
        """Removes the milestones from which a sequence would read the page that `lost` had."""
        nodes = [lost] if self._reasons else []
        while nodes:
            node = nodes.pop()
            if first_live_page(node.depth * PAGE_TOKENS, window) >= lost.depth:
                continue
            if is_milestone(node.depth):
                self.remove(node)
            # What lies behind another gap was removed when that one opened.
            nodes += (child for child in node.children.values() if child.pages[group] != NO_SLOT)

    def clear(self) -> None:
        for name in self._reasons:
            self._note(name, listed=False)
        self._reasons.clear()

    def _note(self, name: int, *, listed: bool) -> None:
        # Opposite changes cancel, which bounds them even if nobody takes them.
        if self._changes.pop(name, None) is None:
            self._changes[name] = listed


def _milestone_name(node: Node) -> int | None:
    while node.depth > 0 and node.parent and not is_milestone(node.depth):
        node = node.parent
    return node.name if node.depth > 0 else None
