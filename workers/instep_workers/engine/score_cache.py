"""Keeps the log-probabilities of scored prompts, so that scoring can use the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable

from instep_core.logprobs import PackedLogprobs
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.prefix_tree import Key, Node

_MAX_BYTES = 64 * 2**20
# A node, its key and its arrays as Python objects, before any log-probability.
_NODE_BYTES = 1536


class ScoreCache:
    """A tree of prompts' items with their scores. The least recently used leaves go first.

    A position can come from the prefix cache only if its logits are not needed, so a job that
    scores its prompt takes the scores that are known from here, and then the pages under them.
    Scores with more alternatives also serve a job that asks for fewer.
    """

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        self._tree = Node(None, (), 0)
        self._scores: OrderedDict[Node, PackedLogprobs] = OrderedDict()
        """The nodes in order of eviction, in which a node comes before its parent."""
        self._alternatives: set[int] = set()
        self.bytes = 0

    def keep(self, sequence: Sequence) -> None:
        """Copies the scores that the sequence has so far."""
        if not (scores := sequence.prompt_scores):
            return
        alternatives = _alternatives(sequence)
        self._alternatives.add(alternatives)
        key = _root_key(sequence, alternatives)
        path = [self._tree.children.get(key) or self._add(self._tree, key, PackedLogprobs())]
        for start in range(0, len(scores), PAGE_TOKENS):
            end = min(start + PAGE_TOKENS, len(scores))
            key, parent = _key(sequence, start, end), path[-1]
            if node := parent.children.get(key):
                path.append(node)
            elif not parent.covers(key):
                path.append(self._add(parent, key, scores.part(start, end, alternatives)))
        self._touch(path)
        while self.bytes > self._max_bytes:
            node, evicted = self._scores.popitem(last=False)
            node.remove()
            self.bytes -= _NODE_BYTES + evicted.nbytes

    def recall(self, sequence: Sequence, running: Iterable[Sequence] = ()) -> None:
        """Gives a sequence that is not running the scores that are kept, or that others have."""
        if not sequence.unscored:
            return
        for other in running:
            if other.unscored:
                self.keep(other)
        wanted, scores = _alternatives(sequence), sequence.prompt_scores
        for alternatives in self._alternatives:
            if alternatives < wanted:
                continue
            path, known = self._walk(sequence, alternatives)
            self._touch(path)
            while len(scores) < known:
                index, offset = divmod(len(scores), PAGE_TOKENS)
                end = min(PAGE_TOKENS, known - index * PAGE_TOKENS)
                scores += self._scores[path[1 + index]].part(offset, end, wanted)

    def _walk(self, sequence: Sequence, alternatives: int) -> tuple[list[Node], int]:
        """The nodes along the prompt, from its root, and how many of its scores they hold."""
        if (root := self._tree.children.get(_root_key(sequence, alternatives))) is None:
            return [], 0
        path, count = [root], len(sequence.job.prompt) - 1
        for start in range(0, count, PAGE_TOKENS):
            key = _key(sequence, start, min(start + PAGE_TOKENS, count))
            if node := path[-1].children.get(key):
                path.append(node)
            elif closest := path[-1].closest_child(key):
                return [*path, closest[0]], start + closest[1]
            else:
                return path, start
        return path, count

    def _add(self, parent: Node, key: Key, scores: PackedLogprobs) -> Node:
        node = parent.add_child(key)
        self._scores[node] = scores
        self.bytes += _NODE_BYTES + scores.nbytes
        return node

    def _touch(self, path: list[Node]) -> None:
        for node in reversed(path):
            self._scores.move_to_end(node)


def is_being_scored(sequence: Sequence, running: Iterable[Sequence]) -> bool:
    """Whether a running sequence is about to score a page's worth of this prompt, or its rest."""
    unscored = sequence.unscored
    end = min(unscored.start + PAGE_TOKENS, unscored.stop)
    if not unscored or end < PAGE_TOKENS:
        return False
    return any(
        other.unscored.start < end <= other.unscored.stop
        and _alternatives(other) >= _alternatives(sequence)
        and other.table.namespace == sequence.table.namespace
        and other.table.items[: end + 1] == sequence.table.items[: end + 1]
        for other in running
    )


def _alternatives(sequence: Sequence) -> int:
    return sequence.job.sampling.prompt_alternatives


def _root_key(sequence: Sequence, alternatives: int) -> Key:
    """The first item has no score, so it belongs to the root."""
    return (*sequence.table.namespace, alternatives, sequence.table.items[0])


def _key(sequence: Sequence, start: int, end: int) -> Key:
    """The items that scores [start, end) are of."""
    return tuple(sequence.table.items[start + 1 : end + 1])
