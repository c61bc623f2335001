"""Keeps this machine's routers running, each on its own pair of ports."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import Any, NoReturn

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from instep_cluster.actors.roster import ROUTER_PREFIX, Roster
from instep_cluster.actors.router_actor import RouterActor, RouterHeartbeat
from instep_cluster.config import ClusterConfig
from instep_cluster.process.failures import StallError, explain, one_line
from instep_cluster.process.machine import OomWatch, full_disks
from instep_cluster.process.threads import first_of, in_background, off_loop
from instep_cluster.supervision.backoff import Backoff
from instep_core.errors import InstepError
from instep_core.runtime.timers import awake_timeout

PULSE_SECONDS = 0.5
# What a router gets, after the drain, to close its connections.
CLOSE_SECONDS = 10.0
# Ending a router cuts its streams, so a short --stall-timeout is for workers alone.
LEAST_PATIENCE = 30.0

logger = logging.getLogger(__name__)


class Routers:
    def __init__(
        self,
        config: ClusterConfig,
        home: str,
        roster: Roster,
        scale: Callable[[int], Awaitable[None]],
    ) -> None:
        self._config = config
        self._home = home
        self._roster = roster
        self._scale = scale
        self._lives = itertools.count()
        self._ports: dict[int, tuple[int, int]] = {}
        self._running: dict[str, ActorHandle[Any]] = {}
        self._pulses: dict[str, RouterHeartbeat] = {}
        self._stopping = False

    def serving(self) -> bool:
        return any(pulse.serving for pulse in list(self._pulses.values()))

    async def run(self) -> None:
        """Raises InstepError if a router cannot start the first time."""
        await first_of(*map(self._keep, range(self._config.routers)))

    async def until_serving(self, workers: Callable[[], Collection[str]]) -> list[tuple[int, int]]:
        """Returns the ports, once every router serves and has all of `workers()`."""
        while len(self._pulses) < self._config.routers or not all(  # noqa: ASYNC110
            pulse.serving and pulse.ready_workers.issuperset(workers())
            for pulse in self._pulses.values()
        ):
            await asyncio.sleep(0.05)
        return [ports for _, ports in sorted(self._ports.items())]

    async def stop(self) -> None:
        self._stopping = True
        timeout = self._config.drain_timeout
        stopping = [actor.stop.remote(timeout) for actor in self._running.values()]
        with contextlib.suppress(TimeoutError):
            async with awake_timeout(timeout + CLOSE_SECONDS):
                await asyncio.gather(*stopping, return_exceptions=True)

    async def _keep(self, index: int) -> NoReturn:
        backoff = Backoff()
        while True:
            born = time.monotonic()
            try:
                await self._live(index)
            except InstepError as failure:
                if self._stopping:
                    await asyncio.Event().wait()
                if index not in self._ports:
                    raise
                delay = backoff.after_death(time.monotonic() - born)
                logger.warning(
                    "%s Starting another%s.", failure, f" in {delay:g} s" if delay else ""
                )
                await asyncio.sleep(delay)

    async def _live(self, index: int) -> None:
        name, config = f"router-{index}", self._config.router
        router_id = f"{self._home}-{next(self._lives):06}"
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
            self._ports[index] = await actor.start.remote(config)
            self._running[router_id] = actor
            self._elect()
            await first_of(
                self._watch(router_id, name, actor, oom),
                self._inform(router_id, actor),
                self._obey(actor),
            )
        except RayError as error:
            raise explain(
                error, f"The process of {name}", oom_killed=oom.killed(), full_disks=full_disks()
            ) from error
        finally:
            self._running.pop(router_id, None)
            self._pulses.pop(router_id, None)
            self._elect()
            in_background(lambda: ray.kill(actor))

    def _spawn(self, router_id: str, name: str) -> ActorHandle[Any]:
        actor: Any = ray.remote(RouterActor).options(
            name=ROUTER_PREFIX + router_id, num_cpus=0, resources={self._home: 1}
        )
        return actor.remote(name, self._config.log_format)  # type: ignore[no-any-return]

    def _elect(self) -> None:
        # Otherwise the roster's discovery elects one among all machines.
        if self._config.role == "all":
            self._roster.elect(list(self._running))

    async def _watch(
        self, router_id: str, name: str, actor: ActorHandle[Any], oom: OomWatch
    ) -> NoReturn:
        patience = max(self._config.router.stall_timeout, LEAST_PATIENCE)
        while True:
            wait = PULSE_SECONDS if self.serving() else PULSE_SECONDS / 4
            try:
                async with awake_timeout(patience):
                    self._pulses[router_id] = await actor.pulse.remote(wait)
            except TimeoutError:
                raise StallError(f"{name} did not answer for {patience:g} s.") from None
            oom.note_alive()

    async def _inform(self, router_id: str, actor: ActorHandle[Any]) -> NoReturn:
        roster = self._roster
        while True:
            changed = roster.changed
            await actor.sync.remote(roster.workers, roster.endings, roster.counter == router_id)
            await changed.wait()

    async def _obey(self, actor: ActorHandle[Any]) -> NoReturn:
        async def carry_out(number: int, workers: int) -> None:
            try:
                await self._scale(workers)
            except InstepError as refusal:
                actor.answer_order.remote(number, refusal)
            else:
                actor.answer_order.remote(number, None)

        orders: set[asyncio.Task[None]] = set()
        while True:
            order = asyncio.create_task(carry_out(*await actor.next_order.remote()))
            orders.add(order)
            order.add_done_callback(orders.discard)
