"""What a router's actor keeps for each model: its links to workers, and the way to change them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from ray.actor import ActorHandle
from ray.exceptions import RayError

from instep_cluster.actors.connector import WorkerConnector
from instep_cluster.actors.membership import Fault
from instep_cluster.actors.weights_change import change_weights
from instep_cluster.actors.weights_order import OrderBoard
from instep_cluster.config import ClusterConfig
from instep_core.errors import NotFoundError, UnavailableError
from instep_core.runtime.timers import awake_timeout

if TYPE_CHECKING:
    from instep_router.router import Router


class ModelControl:
    """Links one model's `Router` to its workers, and is its `Control`."""

    def __init__(
        self, router: "Router", config: ClusterConfig, scale: Callable[[str, int], Awaitable[None]]
    ) -> None:
        """`scale` takes the model's name."""
        self.router = router
        self.namespace = config.namespace
        self._orders = OrderBoard(config.weights_scope)
        self._scale = scale
        self._connectors: dict[str, WorkerConnector] = {}
        router.control = self
        router.pool.on_lost = self._note_loss

    def sync(
        self,
        workers: Mapping[str, ActorHandle[Any]],
        exits: Mapping[str, Fault | None],
        counts: bool,
    ) -> None:
        for worker_id in self._connectors.keys() - workers.keys():
            connector = self._connectors.pop(worker_id)
            fault = exits.get(worker_id, connector.fault)
            connector.end(fault)
            if fault and counts:
                self.router.metrics.restarts.labels(fault).inc()
        for worker_id, actor in workers.items():
            if worker_id not in self._connectors:
                self._connectors[worker_id] = WorkerConnector(self.router, worker_id, actor, counts)

    def ready_workers(self) -> frozenset[str]:
        return frozenset(each.id for each in self.router.pool.statuses() if each.state == "ready")

    async def stop(self) -> None:
        await self.router.drain(0)
        for connector in self._connectors.values():
            connector.end(None)

    async def drain(self, worker_id: str) -> None:
        if worker_id not in self._connectors:
            raise NotFoundError(
                f"There is no worker {worker_id[:100]!r}. `instep status` lists the workers.",
                "worker",
            )
        try:
            async with awake_timeout(self.router.config.stall_timeout):
                await self._connectors[worker_id].drain()
        except (RayError, TimeoutError):
            raise UnavailableError(f"{worker_id} does not answer, and will be replaced.") from None

    async def scale(self, workers: int) -> None:
        await self._scale(self.router.config.model_name, workers)

    async def load_weights(self, source: str) -> None:
        await change_weights(self.router, self._orders, source)

    def _note_loss(self, worker_id: str, reason: str) -> None:
        if (connector := self._connectors.get(worker_id)) and connector.fault:
            connector.fault = "stall" if reason == "stall" else "crash"
