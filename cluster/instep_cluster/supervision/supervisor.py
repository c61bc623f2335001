"""Runs this process's routers and workers, in a Ray that it has already joined."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import ray

from instep_cluster.actors.membership import Membership
from instep_cluster.config import ClusterConfig
from instep_cluster.process.threads import first_of
from instep_cluster.supervision.autoscale import Autoscaler
from instep_cluster.supervision.fleet import Fleet
from instep_cluster.supervision.routers import Routers
from instep_core.errors import InstepError, InvalidRequestError
from instep_core.runtime.timers import AwakeClock

AUTOSCALE_SECONDS = 2.0

logger = logging.getLogger(__name__)


class Supervisor:
    """The control loop of `instep serve`: it starts, scales and drains routers and workers."""

    def __init__(
        self,
        config: ClusterConfig,
        home: str,
        on_ready: Callable[[Sequence[tuple[int, int]]], None],
    ) -> None:
        """`home` is the resource that only this process's node has."""
        self._config = config = _with_device(config)
        self._on_ready = on_ready
        self._membership = Membership()
        self._fleet = self._routers = None
        if config.role != "router":
            self._fleet = Fleet(config, home, self._membership, _fleet_name(config, home))
        if config.runs_routers:
            scale = self._fleet.scale if self._fleet else _refuse_to_scale
            self._routers = Routers(config, home, self._membership, scale)
        self._announced = self._stopping = False

    def ready(self) -> bool:
        """Safe from any thread."""
        if self._stopping or not self._announced:
            return False
        return self._routers.serving() if self._routers else bool(self._own_workers())

    async def run(self, stop: asyncio.Event) -> None:
        """Serves until `stop` is set, then drains. Cancelling it skips the drain.

        Raises InstepError if a router or a worker cannot start the first time.
        """
        coroutines = [self._fleet.run() if self._fleet else self._membership.discover()]
        coroutines += [self._routers.run()] if self._routers else []
        await first_of(*coroutines, self._serve_until(stop))

    def _own_workers(self) -> list[str]:
        return self._fleet.ready() if self._fleet else []

    async def _serve_until(self, stop: asyncio.Event) -> None:
        await first_of(stop.wait(), self._serve())
        self._stopping = True
        if self._announced:
            timeout = self._config.drain_timeout
            logger.info("Draining for up to %g s. Signal again to stop at once.", timeout)
        # Routers first, since their requests need the workers.
        if self._routers:
            await self._routers.stop()
        if self._fleet:
            await self._fleet.stop()

    async def _serve(self) -> None:
        if self._fleet:
            await self._fleet.until_started()
        self._on_ready(
            await self._routers.until_serving(self._own_workers) if self._routers else []
        )
        self._announced = True
        if self._fleet and self._config.autoscale:
            await scale_with_load(self._fleet, Autoscaler(*self._config.autoscale))
        await asyncio.Event().wait()


async def scale_with_load(fleet: Fleet, autoscaler: Autoscaler) -> NoReturn:
    clock = AwakeClock(2 * AUTOSCALE_SECONDS)
    while True:
        await asyncio.sleep(AUTOSCALE_SECONDS)
        loads = fleet.loads()
        if (wanted := autoscaler.decide(clock(), loads)) != len(loads):
            try:
                await fleet.scale(wanted)
            except InstepError as refusal:
                logger.warning("%s", refusal)


async def _refuse_to_scale(workers: int) -> None:
    raise InvalidRequestError(
        "This router runs no workers of its own. Start or stop `instep serve --role worker` "
        "processes; on Kubernetes, change worker.replicas."
    )


def _with_device(config: ClusterConfig) -> ClusterConfig:
    """Decided once, since streams cannot move between kinds of device."""
    if config.role == "router" or config.engine.device != "auto":
        return config
    engine = replace(config.engine, device="cuda" if ray.cluster_resources().get("GPU") else "cpu")
    logger.info("Workers run with --device %s.", engine.device)
    return replace(config, engine=engine)


def _fleet_name(config: ClusterConfig, home: str) -> str:
    """On a shared cluster, ids must differ from those of every other process, past or present."""
    if config.ray_address is None:
        return "worker"
    return f"{'worker' if config.runs_routers else socket.gethostname()}-{home[-6:]}"
