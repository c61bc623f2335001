"""The workers that this process's routers should know."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from instep_cluster.config import MAX_WORKERS
from instep_cluster.process.threads import off_loop

Fault = Literal["crash", "stall"]

# Actors are named with these before their ids.
WORKER_PREFIX = "worker/"
ROUTER_PREFIX = "router/"
DISCOVERY_SECONDS = 0.5


class Roster:
    def __init__(self) -> None:
        self.workers: dict[str, ActorHandle[Any]] = {}
        self.endings: dict[str, Fault | None] = {}
        """How the latest workers ended, where that is known. None is no fault."""
        self.counter: str | None = None
        """The router that counts what all of them see, so that a sum over routers is right."""
        self.changed = asyncio.Event()
        """Set at the next change, and then replaced."""

    def add(self, worker_id: str, actor: ActorHandle[Any]) -> None:
        self.workers[worker_id] = actor
        self._announce()

    def remove(self, worker_id: str, fault: Fault | None) -> None:
        if self.workers.pop(worker_id, None):
            self.endings[worker_id] = fault
            if len(self.endings) > MAX_WORKERS:
                del self.endings[next(iter(self.endings))]
            self._announce()

    def elect(self, routers: list[str]) -> None:
        if (counter := min(routers, default=None)) != self.counter:
            self.counter = counter
            self._announce()

    async def discover(self) -> NoReturn:
        """Follows the workers that other processes run. While the head is away, nothing changes."""
        while True:
            with contextlib.suppress(RayError):
                workers, routers = await off_loop(lambda: _look(dict(self.workers)))
                self.elect(routers)
                if workers.keys() != self.workers.keys():
                    self.workers = workers
                    self._announce()
            await asyncio.sleep(DISCOVERY_SECONDS)

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


def _look(known: Mapping[str, ActorHandle[Any]]) -> tuple[dict[str, ActorHandle[Any]], list[str]]:
    workers, routers = {}, []
    for name in map(str, ray.util.list_named_actors()):
        if name.startswith(ROUTER_PREFIX):
            routers.append(name.removeprefix(ROUTER_PREFIX))
        elif name.startswith(WORKER_PREFIX):
            worker_id = name.removeprefix(WORKER_PREFIX)
            with contextlib.suppress(ValueError):  # It has ended since the listing.
                workers[worker_id] = known.get(worker_id) or ray.get_actor(name)
    return workers, routers
