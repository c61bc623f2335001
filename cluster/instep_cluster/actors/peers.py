"""A worker's calls to other workers, whose KV blocks come through Ray's object store."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray.actor import ActorHandle

from instep_cluster.actors.membership import WORKER_PREFIX
from instep_cluster.config import MAX_WORKERS
from instep_cluster.process.threads import in_background
from instep_core.kv_messages import BlockOffer, BlockQuery
from instep_core.peers import BlockData

# Names are looked up on Ray's head. If that is down, computing the pages beats waiting.
LOOKUP_SECONDS = 2.0


class RayPeers:
    """`Peers` over Ray. An address is a worker's id, which names an actor in one namespace only.

    Blocks are read in place from the node's shared memory, and hold it for as long as they live.
    """

    def __init__(self, namespace: str | None = None) -> None:
        self._namespace = namespace
        self._lock = threading.Lock()
        self._actors: dict[str, Future[ActorHandle[Any]]] = {}
        """The most recently used last."""

    def offer_blocks(self, address: str, query: BlockQuery, timeout: float) -> BlockOffer:
        offer: BlockOffer = self._call(address, "offer_blocks", query, timeout)
        return offer

    def read_blocks(
        self, address: str, keys: Sequence[bytes], timeout: float
    ) -> Sequence[BlockData | None]:
        blocks: list[BlockData | None] = self._call(address, "read_blocks", keys, timeout)
        return blocks

    def _call(self, address: str, method: str, argument: object, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        actor = self._find(address).result(min(timeout, LOOKUP_SECONDS))
        # In an async actor `ray.get` logs a warning, on whichever thread it is called.
        answer = getattr(actor, method).remote(argument).future()
        return answer.result(max(deadline - time.monotonic(), 0))

    def _find(self, address: str) -> Future[ActorHandle[Any]]:
        with self._lock:
            lookup = self._actors.pop(address, None)
            if lookup is None or (lookup.done() and lookup.exception()):
                lookup = in_background(
                    lambda: ray.get_actor(WORKER_PREFIX + address, self._namespace)
                )
            self._actors[address] = lookup
            if len(self._actors) > MAX_WORKERS:
                del self._actors[next(iter(self._actors))]
            return lookup
