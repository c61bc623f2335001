"""Runs this process's routers and workers, in a Ray that it has already joined."""

import asyncio
import logging
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import ray

from instep_cluster.config import ClusterConfig
from instep_cluster.process.threads import first_of
from instep_cluster.supervision.autoscale import Autoscaler
from instep_cluster.supervision.deployment import Deployment
from instep_cluster.supervision.fleet import Fleet
from instep_cluster.supervision.routers import Routers
from instep_core.errors import InstepError
from instep_core.runtime.timers import AwakeClock

AUTOSCALE_SECONDS = 2.0

logger = logging.getLogger(__name__)


class Supervisor:
    """The control loop of `instep serve`: it starts, scales and drains routers and workers."""

    def __init__(
        self,
        config: ClusterConfig,
        home: str,
        on_ready: Callable[[Sequence[tuple[int, int]], Sequence[str]], None],
    ) -> None:
        """`home` is the resource that only this process's node has."""
        self._config = config
        self._on_ready = on_ready
        self._deployments = [
            Deployment(_with_device(model), home, _fleet_name(model, home) + suffix)
            for model, suffix in zip(config.models, _id_suffixes(config.models), strict=True)
            if not model.failed
        ]
        self._routers = Routers(config, home, self._deployments) if config.runs_routers else None
        self._announced = self._stopping = False

    def ready(self) -> bool:
        """Whether any model is served. Safe from any thread."""
        if self._stopping:
            return False
        started = [each for each in self._deployments if each.started.is_set()]
        # Among several models, one that is slow to load must not keep the others out of service.
        if not (self._announced or (started and self._config.others)):
            return False
        if self._routers:
            return self._routers.serving()
        return any(each.ready_workers() for each in started)

    async def run(self, stop: asyncio.Event) -> None:
        """Serves until `stop` is set, then drains. Cancelling it skips the drain.

        Raises InstepError if a router cannot start the first time, or no model's workers can.
        """
        coroutines = [
            each.run([d for d in self._deployments if d is not each]) for each in self._deployments
        ]
        coroutines += [self._routers.run()] if self._routers else []
        await first_of(*coroutines, self._serve_until(stop))

    async def _serve_until(self, stop: asyncio.Event) -> None:
        await first_of(stop.wait(), self._announce(), *map(_autoscale, self._deployments))
        self._stopping = True
        if self._announced:
            timeout = self._config.drain_timeout
            logger.info("Draining for up to %g s. Signal again to stop at once.", timeout)
        # Routers first, since their requests need the workers.
        if self._routers:
            await self._routers.stop()
        await asyncio.gather(*(each.stop() for each in self._deployments))

    async def _announce(self) -> None:
        for deployment in self._deployments:
            await deployment.settled.wait()
        ports = await self._routers.until_serving() if self._routers else []
        routed = self._routers.models() if self._routers else {e.name for e in self._deployments}
        if self._routers and any(model.router.lora for model in self._config.models):
            for name, refusal in (await self._routers.refused_adapters()).items():
                routed.discard(name)
                if not any(e.name in routed and e.started.is_set() for e in self._deployments):
                    raise refusal
                logger.error("The model %r is not served. %s", name, refusal)
        served = [e.name for e in self._deployments if e.started.is_set() and e.name in routed]
        if served:
            self._on_ready(ports, served)
            self._announced = True
        # Workers that no router can use only take the others' room.
        await asyncio.gather(*(e.stop() for e in self._deployments if e.name not in routed))
        await asyncio.Event().wait()


async def _autoscale(deployment: Deployment) -> None:
    await deployment.started.wait()
    if deployment.fleet and deployment.config.autoscale:
        await scale_with_load(deployment.fleet, Autoscaler(*deployment.config.autoscale))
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


def _id_suffixes(models: Sequence[ClusterConfig]) -> list[str]:
    """Among several models, a worker's id says whose it is, and no two models share one."""
    if len(models) == 1:
        return [""]
    names = (model.router.model_name.rstrip("/").rpartition("/")[2] for model in models)
    short = [re.sub("[^a-z0-9]+", "-", name.lower())[:32].strip("-") for name in names]
    if len(set(short)) < len(short) or not all(short):
        short = [f"m{index}" for index in range(len(models))]
    return [f"-{name}" for name in short]
