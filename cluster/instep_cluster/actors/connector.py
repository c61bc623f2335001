"""Keeps one router linked to one worker, from the worker's start to its end."""

import asyncio
import logging
from typing import TYPE_CHECKING, Any

from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from instep_cluster.actors.membership import Fault
from instep_cluster.actors.worker_actor import Drain
from instep_cluster.actors.worker_link import RayWorkerLink
from instep_cluster.process.threads import first_of
from instep_core.errors import ConfigError
from instep_core.messages import WorkerInfo
from instep_core.protocol import PROTOCOL_ID

if TYPE_CHECKING:
    from instep_router.router import Router

RETRY_SECONDS = 0.5
# How long new requests wait for the successor of the only worker. A large model loads for minutes.
SUCCESSOR_SECONDS = 600.0

logger = logging.getLogger(__name__)


class WorkerConnector:
    """A task that links a router's pool to one worker actor, and reconnects when the link breaks.

    It never ends the worker: the fault may be this router's, and other routers may be served.
    """

    def __init__(
        self, router: "Router", worker_id: str, actor: ActorHandle[Any], counted: bool
    ) -> None:
        self.fault: Fault | None = "crash"
        """The fault to record if the worker ended now. None once it drains."""
        self._pool = router.pool
        self._stall_timeout = router.config.stall_timeout
        self._id = worker_id
        self._actor = actor
        self._pool.expect(worker_id, counted=counted)
        self._task = asyncio.create_task(self._keep_running())

    async def drain(self) -> None:
        """Tells the worker to drain. Every router, this one too, learns it from `await_drain`.

        The only worker goes on serving until its successor is ready, if there is room for both.
        """
        if [worker.id for worker in self._pool.admitting()] == [self._id]:
            await self._actor.ask_for_successor.remote()
        else:
            await self._actor.drain.remote(Drain(replaced=True))

    def end(self, fault: Fault | None) -> None:
        self._task.cancel()
        self._pool.detach(self._id, crashed=fault is not None)

    async def _keep_running(self) -> None:
        try:
            seconds, replaced = await first_of(self._await_drain(), self._stay_linked())
        except ConfigError as refusal:
            logger.error("%s refuses this router: %s", self._id, refusal)
            self.fault = None
            self._pool.detach(self._id, crashed=False)
        else:
            self.fault = None
            await self._pool.drain(self._id, seconds, SUCCESSOR_SECONDS if replaced else 0)

    async def _stay_linked(self) -> None:
        while True:
            if connection := await self._connect():
                number, info = connection
                link = RayWorkerLink(self._actor, number, self._stall_timeout)
                self._pool.attach(self._id, info, link)
                self.fault = "crash"
                await link.closed.wait()
            await asyncio.sleep(RETRY_SECONDS)

    async def _connect(self) -> tuple[int, WorkerInfo] | None:
        try:
            return await self._actor.connect.remote(PROTOCOL_ID)  # type: ignore[no-any-return]
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, ConfigError):
                raise error.cause from None
            return None

    async def _await_drain(self) -> tuple[float, bool]:
        while True:
            try:
                drain: tuple[float, bool] | None = await self._actor.await_drain.remote()
            except RayError:
                await asyncio.sleep(RETRY_SECONDS)
            else:
                if drain is not None:
                    return drain
