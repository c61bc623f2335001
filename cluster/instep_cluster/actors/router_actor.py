"""The router as a Ray actor. It imports the frontends only as it starts."""

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray.actor import ActorHandle
from ray.exceptions import RayError

from instep_cluster.actors.connector import WorkerConnector
from instep_cluster.actors.membership import Fault
from instep_cluster.process.gc_freeze import importing, settle
from instep_core.errors import InstepError, NotFoundError, OverloadedError, UnavailableError
from instep_core.runtime.logs import LogFormat, set_up_logging
from instep_core.runtime.timers import awake_timeout
from instep_router.config import RouterConfig

if TYPE_CHECKING:
    from instep_router.server import RouterServer

MAX_SCALE_REQUESTS = 16


@dataclass(frozen=True, slots=True)
class RouterHeartbeat:
    """A router's answer to the supervisor's health check."""

    serving: bool
    ready_workers: frozenset[str]


class RouterActor:
    """A Ray actor that hosts a `RouterServer`, and is its `Control` for draining and scaling.

    Every method is a coroutine, so that all run on the loop that serves the requests.
    """

    _server: "RouterServer"

    def __init__(self, name: str, log_format: LogFormat) -> None:
        set_up_logging(log_format, name)
        self._connectors: dict[str, WorkerConnector] = {}
        self._scale_numbers = itertools.count()
        self._scale_requests: asyncio.Queue[tuple[int, int]] = asyncio.Queue()
        self._scale_results: dict[int, asyncio.Future[InstepError | None]] = {}

    async def start(self, config: RouterConfig) -> tuple[int, int]:
        """Returns the HTTP and gRPC ports."""
        with importing():
            from instep_cluster.actors.context_link import table_links
            from instep_router.server import RouterServer

        self._server = RouterServer(config, *table_links(config))
        addresses = await self._server.start()
        settle()
        self._server.router.control = self
        self._server.router.pool.on_lost = self._note_loss
        return addresses.http_port, addresses.grpc_port

    async def sync(
        self,
        workers: Mapping[str, ActorHandle[Any]],
        exits: Mapping[str, Fault | None],
        counts: bool,
    ) -> None:
        """Takes the whole membership, so that a router that has just started needs nothing else."""
        router = self._server.router
        for worker_id in self._connectors.keys() - workers.keys():
            connector = self._connectors.pop(worker_id)
            fault = exits.get(worker_id, connector.fault)
            connector.end(fault)
            if fault and counts:
                router.metrics.restarts.labels(fault).inc()
        for worker_id, actor in workers.items():
            if worker_id not in self._connectors:
                self._connectors[worker_id] = WorkerConnector(router, worker_id, actor, counts)

    async def heartbeat(self, wait: float) -> RouterHeartbeat:
        await asyncio.sleep(wait)
        router = self._server.router
        ready = (status.id for status in router.pool.statuses() if status.state == "ready")
        return RouterHeartbeat(router.serving, frozenset(ready))

    async def stop(self, drain_timeout: float) -> None:
        await self._server.router.drain(drain_timeout)
        for connector in self._connectors.values():
            connector.end(None)
        await self._server.stop()

    async def drain(self, worker_id: str) -> None:
        if worker_id not in self._connectors:
            raise NotFoundError(
                f"There is no worker {worker_id[:100]!r}. `instep status` lists the workers.",
                "worker",
            )
        try:
            async with awake_timeout(self._server.router.config.stall_timeout):
                await self._connectors[worker_id].drain()
        except (RayError, TimeoutError):
            raise UnavailableError(f"{worker_id} does not answer, and will be replaced.") from None

    async def scale(self, workers: int) -> None:
        if len(self._scale_results) >= MAX_SCALE_REQUESTS:
            raise OverloadedError(
                f"{MAX_SCALE_REQUESTS} orders to scale are open, which is the limit."
            )
        number = next(self._scale_numbers)
        answer = self._scale_results[number] = asyncio.get_running_loop().create_future()
        self._scale_requests.put_nowait((number, workers))
        if refusal := await asyncio.shield(answer):
            raise refusal

    async def next_scale_request(self) -> tuple[int, int]:
        """A long poll by the supervisor, which is no actor and so cannot be called."""
        return await self._scale_requests.get()

    async def finish_scale_request(self, number: int, refusal: InstepError | None) -> None:
        self._scale_results.pop(number).set_result(refusal)

    def _note_loss(self, worker_id: str, reason: str) -> None:
        if (connector := self._connectors.get(worker_id)) and connector.fault:
            connector.fault = "stall" if reason == "stall" else "crash"
