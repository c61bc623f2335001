"""A router's connection to one worker actor."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from instep_core.messages import Command, Report
from instep_router.link import WorkerLostError

# How long an idle worker holds a poll open. News ends it at once.
POLL_SECONDS = 2.0

logger = logging.getLogger(__name__)


class RayWorkerLink:
    """One actor call for each batch of commands, and one for each report."""

    def __init__(self, worker_id: str, actor: ActorHandle[Any]) -> None:
        self._worker_id = worker_id
        self._actor = actor
        # Bounded by the router's admission: at most a job and its cancellation for each choice.
        self._unsent: list[Command] = []
        self._sender: asyncio.Task[None] | None = None

    def send(self, commands: Sequence[Command]) -> None:
        self._unsent.extend(commands)
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_batches())

    async def receive(self) -> Report:
        try:
            report: Report = await self._actor.receive.remote(POLL_SECONDS)
        except RayError as error:
            self._abandon(error)
            raise WorkerLostError(f"Worker {self._worker_id} is gone.") from error
        return report

    async def _send_batches(self) -> None:
        # Ray keeps no order among the calls to a threaded actor, so only one is ever in flight.
        try:
            while self._unsent:
                batch, self._unsent = self._unsent, []
                await self._actor.send.remote(batch)
        except RayError as error:
            self._abandon(error)
        else:
            self._sender = None

    def _abandon(self, error: RayError) -> None:
        """A worker that may have missed a message is of no use. Its death brings a new one."""
        if isinstance(error, RayTaskError):
            logger.error("%s failed: %s", self._worker_id, error.cause)
        ray.kill(self._actor)
