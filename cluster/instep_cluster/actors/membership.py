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


class Membership:
    """One model's live worker actors, which the supervisor passes on to its routers."""

    def __init__(self, namespace: str = "instep") -> None:
        self._namespace = namespace
        self.workers: dict[str, ActorHandle[Any]] = {}
        self.exits: dict[str, Fault | None] = {}
        """Why the latest workers ended, where that is known. None is a clean exit."""
        self.metrics_router: str | None = None
        """The one router that counts worker restarts, so that a sum over routers is right."""
        self.changed = asyncio.Event()
        """Set at the next change, and then replaced."""

    def add(self, worker_id: str, actor: ActorHandle[Any]) -> None:
        self.workers[worker_id] = actor
        self._notify()

    def remove(self, worker_id: str, fault: Fault | None) -> None:
        if self.workers.pop(worker_id, None):
            self.exits[worker_id] = fault
            if len(self.exits) > MAX_WORKERS:
                del self.exits[next(iter(self.exits))]
            self._notify()

    def elect(self, routers: list[str]) -> None:
        if (metrics_router := min(routers, default=None)) != self.metrics_router:
            self.metrics_router = metrics_router
            self._notify()

    async def discover(self) -> NoReturn:
        """Follows the workers that other processes run. While the head is away, nothing changes."""
        while True:
            with contextlib.suppress(RayError):
                workers, routers = await off_loop(
                    lambda: _list_actors(self._namespace, dict(self.workers))
                )
                self.elect(routers)
                if workers.keys() != self.workers.keys():
                    self.workers = workers
                    self._notify()
            await asyncio.sleep(DISCOVERY_SECONDS)

    def _notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


def _list_actors(
    namespace: str, known: Mapping[str, ActorHandle[Any]]
) -> tuple[dict[str, ActorHandle[Any]], list[str]]:
    workers, routers = {}, []
    own = ray.get_runtime_context().namespace
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    for actor in actors:
        name = actor["name"]
        if name.startswith(ROUTER_PREFIX) and actor["namespace"] == own:
            routers.append(name.removeprefix(ROUTER_PREFIX))
        elif name.startswith(WORKER_PREFIX) and actor["namespace"] == namespace:
            worker_id = name.removeprefix(WORKER_PREFIX)
            with contextlib.suppress(ValueError):  # It has ended since the listing.
                workers[worker_id] = known.get(worker_id) or ray.get_actor(name, namespace)
    return workers, routers
