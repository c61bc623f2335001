"""The router as a Ray actor. It imports the fronts only as it starts."""

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray.actor import ActorHandle
from ray.exceptions import RayError

from instep_cluster.actors.attachment import Attachment
from instep_cluster.actors.roster import Fault
from instep_cluster.process.gc_freeze import importing, settle
from instep_core.errors import InstepError, NotFoundError, OverloadedError, UnavailableError
from instep_core.runtime.logs import LogFormat, set_up_logging
from instep_core.runtime.timers import awake_timeout
from instep_router.config import RouterConfig

if TYPE_CHECKING:
    from instep_router.server import RouterServer

MAX_ORDERS = 16


@dataclass(frozen=True, slots=True)
class RouterHeartbeat:
    serving: bool
    ready_workers: frozenset[str]


class RouterActor:
    """Every method is a coroutine, so that all run on the loop that serves the requests.

    It is also the router's `Control`.
    """

    _server: "RouterServer"

    def __init__(self, name: str, log_format: LogFormat) -> None:
        set_up_logging(log_format, name)
        self._attachments: dict[str, Attachment] = {}
        self._order_numbers = itertools.count()
        self._orders: asyncio.Queue[tuple[int, int]] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[InstepError | None]] = {}

    async def start(self, config: RouterConfig) -> tuple[int, int]:
        """Returns the HTTP and gRPC ports."""
        with importing():
            from instep_cluster.actors.context_link import ContextLink
            from instep_router.server import RouterServer

        self._server = RouterServer(config, ContextLink(config))
        addresses = await self._server.start()
        settle()
        self._server.router.control = self
        self._server.router.pool.on_lost = self._note_loss
        return addresses.http_port, addresses.grpc_port

    async def sync(
        self,
        workers: Mapping[str, ActorHandle[Any]],
        endings: Mapping[str, Fault | None],
        counts: bool,
    ) -> None:
        """Takes the whole roster, so that a router that has just started needs nothing else."""
        router = self._server.router
        for worker_id in self._attachments.keys() - workers.keys():
            attachment = self._attachments.pop(worker_id)
            fault = endings.get(worker_id, attachment.fault)
            attachment.end(fault)
            if fault and counts:
                router.metrics.count_restart(fault)
        for worker_id, actor in workers.items():
            if worker_id not in self._attachments:
                self._attachments[worker_id] = Attachment(router, worker_id, actor, counts)

    async def pulse(self, wait: float) -> RouterHeartbeat:
        await asyncio.sleep(wait)
        router = self._server.router
        ready = (status.id for status in router.pool.statuses() if status.state == "ready")
        return RouterHeartbeat(router.serving, frozenset(ready))

    async def stop(self, drain_timeout: float) -> None:
        await self._server.drain(drain_timeout)
        for attachment in self._attachments.values():
            attachment.end(None)
        await self._server.stop()

    async def drain(self, worker_id: str) -> None:
        if worker_id not in self._attachments:
            raise NotFoundError(
                f"There is no worker {worker_id[:100]!r}. `instep status` lists the workers.",
                "worker",
            )
        try:
            async with awake_timeout(self._server.router.config.stall_timeout):
                await self._attachments[worker_id].drain()
        except (RayError, TimeoutError):
            raise UnavailableError(f"{worker_id} does not answer, and will be replaced.") from None

    async def scale(self, workers: int) -> None:
        if len(self._answers) >= MAX_ORDERS:
            raise OverloadedError(f"{MAX_ORDERS} orders to scale are open, which is the limit.")
        number = next(self._order_numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._orders.put_nowait((number, workers))
        if refusal := await asyncio.shield(answer):
            raise refusal

    async def next_order(self) -> tuple[int, int]:
        """The supervisor is no actor and cannot be called, so it asks."""
        return await self._orders.get()

    async def answer_order(self, number: int, refusal: InstepError | None) -> None:
        self._answers.pop(number).set_result(refusal)

    def _note_loss(self, worker_id: str, reason: str) -> None:
        if (attachment := self._attachments.get(worker_id)) and attachment.fault:
            attachment.fault = "stall" if reason == "stall" else "crash"
