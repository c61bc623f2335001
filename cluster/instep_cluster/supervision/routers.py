"""Keeps this machine's routers running, each on its own pair of ports."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from instep_cluster.actors.membership import ROUTER_PREFIX
from instep_cluster.actors.router_actor import RouterActor, RouterHeartbeat
from instep_cluster.config import ClusterConfig
from instep_cluster.process.failures import StallError, explain, one_line
from instep_cluster.process.machine import OomWatch, full_disks
from instep_cluster.process.threads import first_of, in_background, off_loop
from instep_cluster.supervision.backoff import Backoff
from instep_cluster.supervision.deployment import Deployment
from instep_core.errors import ConfigError, InstepError
from instep_core.runtime.timers import awake_timeout
from instep_router.access.key_files import KeyWatcher

HEARTBEAT_SECONDS = 0.5
# What a router gets, after the drain, to close its connections.
CLOSE_SECONDS = 10.0
# Ending a router cuts its streams, so a short --stall-timeout is for workers alone.
MIN_STALL_TIMEOUT = 30.0

logger = logging.getLogger(__name__)


class Routers:
    """The router actors that this process runs. One that dies is replaced on its ports."""

    def __init__(self, config: ClusterConfig, home: str, deployments: Sequence[Deployment]) -> None:
        self._config = config
        self._home = home
        self._deployments = {each.name: each for each in deployments}
        self._serials = itertools.count()
        self._ports: dict[int, tuple[int, int]] = {}
        self._running: dict[str, ActorHandle[Any]] = {}
        self._heartbeats: dict[str, RouterHeartbeat] = {}
        self._stopping = False

    def serving(self) -> bool:
        return any(heartbeat.serving for heartbeat in list(self._heartbeats.values()))

    async def run(self) -> None:
        """Raises InstepError if a router cannot start the first time."""
        await first_of(*map(self._keep_running, range(self._config.routers)), self._follow_keys())

    def models(self) -> set[str]:
        """Those whose files some router could read."""
        return {name for each in self._heartbeats.values() for name in each.ready_workers}

    async def until_serving(self) -> list[tuple[int, int]]:
        """Returns the ports, once every router serves and has all of this process's workers."""

        def has_all(heartbeat: RouterHeartbeat) -> bool:
            return heartbeat.serving and all(
                ready.issuperset(self._deployments[model].ready_workers())
                for model, ready in heartbeat.ready_workers.items()
            )

        while len(self._heartbeats) < self._config.routers or not all(  # noqa: ASYNC110
            map(has_all, self._heartbeats.values())
        ):
            await asyncio.sleep(0.05)
        return [ports for _, ports in sorted(self._ports.items())]

    async def refused_adapters(self) -> dict[str, ConfigError]:
        """Why each model's `--lora` does not fit it. Call it once the routers have workers."""
        refusals: dict[str, ConfigError] = {}
        for actor in list(self._running.values()):
            with contextlib.suppress(RayError):  # Requests for the adapter will say so.
                refusals |= await actor.refused_adapters.remote()
        return refusals

    async def stop(self) -> None:
        self._stopping = True
        timeout = self._config.drain_timeout
        stopping = [actor.stop.remote(timeout) for actor in self._running.values()]
        with contextlib.suppress(TimeoutError):
            async with awake_timeout(timeout + CLOSE_SECONDS):
                await asyncio.gather(*stopping, return_exceptions=True)

    async def _follow_keys(self) -> None:
        """Here and not in the routers, so that one that is replaced gets the last good keys."""
        access = self._config.router.access
        async for keys in KeyWatcher(access.key_sources, access.keyring.keys).changes():
            access.keyring.replace(keys)
            for actor in self._running.values():
                actor.set_keys.remote(keys)

    async def _keep_running(self, index: int) -> NoReturn:
        backoff = Backoff()
        while True:
            started_at = time.monotonic()
            try:
                await self._run_once(index)
            except InstepError as failure:
                if self._stopping:
                    await asyncio.Event().wait()
                if index not in self._ports:
                    raise
                delay = backoff.after_death(time.monotonic() - started_at)
                logger.warning(
                    "%s Starting another%s.", failure, f" in {delay:g} s" if delay else ""
                )
                await asyncio.sleep(delay)

    async def _run_once(self, index: int) -> None:
        name, config = f"router-{index}", self._config.router
        router_id = f"{self._home}-{next(self._serials):06}"
        http_port, grpc_port = self._ports.get(index) or (
            config.http_port and config.http_port + index,
            config.grpc_port and config.grpc_port + index,
        )
        try:
            actor = await off_loop(lambda: self._spawn(router_id, name))
        except RayError as error:
            raise InstepError(f"Ray could not start {name}: {one_line(error)}") from error
        oom = OomWatch()
        try:
            config = replace(config, http_port=http_port, grpc_port=grpc_port)
            models = replace(self._config, router=config).models
            self._ports[index] = await actor.start.remote(models)
            self._running[router_id] = actor
            actor.set_keys.remote(config.access.keyring.keys)  # They may have changed meanwhile.
            self._elect()
            await first_of(
                self._watch(router_id, name, actor, oom),
                *(self._sync(router_id, actor, each) for each in self._deployments.values()),
                self._serve_scale_requests(actor),
            )
        except RayError as error:
            raise explain(
                error, f"The process of {name}", oom_killed=oom.killed(), full_disks=full_disks()
            ) from error
        finally:
            self._running.pop(router_id, None)
            self._heartbeats.pop(router_id, None)
            self._elect()
            in_background(lambda: ray.kill(actor))

    def _spawn(self, router_id: str, name: str) -> ActorHandle[Any]:
        actor: Any = ray.remote(RouterActor).options(
            name=ROUTER_PREFIX + router_id, num_cpus=0, resources={self._home: 1}
        )
        return actor.remote(name, self._config.log_format)  # type: ignore[no-any-return]

    def _elect(self) -> None:
        # Otherwise `Membership.discover` elects one among all machines.
        if self._config.role == "all":
            for deployment in self._deployments.values():
                deployment.membership.elect(list(self._running))

    async def _watch(
        self, router_id: str, name: str, actor: ActorHandle[Any], oom: OomWatch
    ) -> NoReturn:
        timeout = max(self._config.router.stall_timeout, MIN_STALL_TIMEOUT)
        while True:
            wait = HEARTBEAT_SECONDS if self.serving() else HEARTBEAT_SECONDS / 4
            try:
                async with awake_timeout(timeout):
                    self._heartbeats[router_id] = await actor.heartbeat.remote(wait)
            except TimeoutError:
                raise StallError(f"{name} did not answer for {timeout:g} s.") from None
            oom.note_alive()

    async def _sync(
        self, router_id: str, actor: ActorHandle[Any], deployment: Deployment
    ) -> NoReturn:
        membership = deployment.membership
        while True:
            changed = membership.changed
            counts = membership.metrics_router == router_id
            await actor.sync.remote(deployment.name, membership.workers, membership.exits, counts)
            await changed.wait()

    async def _serve_scale_requests(self, actor: ActorHandle[Any]) -> NoReturn:
        async def carry_out(number: int, model: str, workers: int) -> None:
            try:
                await self._deployments[model].scale(workers)
            except InstepError as refusal:
                actor.finish_scale_request.remote(number, refusal)
            else:
                actor.finish_scale_request.remote(number, None)

        running: set[asyncio.Task[None]] = set()
        while True:
            task = asyncio.create_task(carry_out(*await actor.next_scale_request.remote()))
            running.add(task)
            task.add_done_callback(running.discard)
