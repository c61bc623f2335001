"""A tree of computed items, with a node for each page's worth."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from instep_core.prefixes import extend_hash
from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS

Key = tuple[int, ...]


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


class Node:
    """Up to a page of items, with the page that stores them in each cache group.

    Children are keyed by the items themselves, so there is no hash to collide. No child's key is a
    prefix of a sibling's, and a key shorter than a page is a leaf.
    """

    __slots__ = ("_sorted_keys", "children", "depth", "key", "name", "pages", "parent", "snapshots")

    def __init__(self, parent: "Node | None", key: Key, groups: int) -> None:
        self.parent = parent
        """None for the root, and once the node is removed."""
        self.key = key
        self.depth: int = parent.depth + 1 if parent else -1
        """In pages, from its namespace's root."""
        self.name: int | None = None
        """The prefix hash that routers look for. None if no new request can reach this node."""
        if parent and parent.name is not None:
            self.name = extend_hash(parent.name, key)
        self.pages = [NO_SLOT] * groups
        self.children: dict[Key, Node] = {}
        self.snapshots: dict[Key, int] = {}
        """Slots with the recurrent state after this node and up to a page of further items."""
        self._sorted_keys: list[Key] = []

    def closest_child(self, key: Key) -> "tuple[Node, int] | None":
        """The child that shares the most of `key`, and how much."""
        # In sorted order, the longest common prefix is with a neighbour.
        at = bisect_left(self._sorted_keys, key)
        neighbours = self._sorted_keys[max(at - 1, 0) : at + 1]
        shared, best = max(((common_length(key, k), k) for k in neighbours), default=(0, ()))
        return (self.children[best], shared) if shared else None

    def walk(self, items: Sequence[int], limit: int) -> "tuple[list[Node], int]":
        """The nodes below this one that have the first of `limit` items, and how many they have."""
        node, path = self, []
        for start in range(0, limit, PAGE_TOKENS):
            key = tuple(items[start : min(start + PAGE_TOKENS, limit)])
            if len(key) == PAGE_TOKENS and key in node.children:
                node = node.children[key]
                path.append(node)
            elif closest := node.closest_child(key):
                return [*path, closest[0]], start + closest[1]
            else:
                return path, start
        return path, limit

    def add_child(self, key: Key) -> "Node":
        child = self.children[key] = Node(self, key, len(self.pages))
        insort(self._sorted_keys, key)
        return child

    def remove(self) -> None:
        assert self.parent is not None
        del self.parent.children[self.key]
        del self.parent._sorted_keys[bisect_left(self.parent._sorted_keys, self.key)]
        self.parent = None

    def covers(self, key: Key) -> bool:
        """Whether a child starts with `key`."""
        closest = self.closest_child(key)
        return closest is not None and closest[1] == len(key)

    @property
    def is_empty(self) -> bool:
        return not (self.children or self.snapshots) and all(p == NO_SLOT for p in self.pages)
