"""Orders the texts of several tenants, by self-clocked weighted fair queueing of their tokens."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """A text's tag is the virtual time at which it would end, were the worker shared exactly."""

    def __init__(self, cost: Callable[[T], float]) -> None:
        """`cost` is a text's tokens over its tenant's weight."""
        self._cost = cost
        self._now = 0.0
        self._starts: dict[str, float] = {}
        """Where each tenant's next text begins. A tenant with no texts is forgotten."""

    def merge(self, queues: Mapping[str, Iterator[T]]) -> Iterator[tuple[T, bool]]:
        """Each text, and whether it is its tenant's last. It counts once the next is asked for."""
        self._starts = starts = {id_: self._starts.get(id_, self._now) for id_ in queues}
        heads = {id_: next(queue) for id_, queue in queues.items()}
        tags = [(starts[id_] + self._cost(text), id_) for id_, text in heads.items()]
        heapq.heapify(tags)
        while tags:
            tag, id_ = heapq.heappop(tags)
            following = next(queues[id_], None)
            yield heads[id_], following is None
            self._now, starts[id_] = max(self._now, tag), tag
            if following is not None:
                heads[id_] = following
                heapq.heappush(tags, (tag + self._cost(following), id_))
