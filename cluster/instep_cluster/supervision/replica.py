"""One worker's life: its placement and the actors of its ranks, which start and end together."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, NoReturn

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from instep_cluster.actors.membership import WORKER_PREFIX
from instep_cluster.actors.worker_actor import Drain, Heartbeat, WorkerActor
from instep_cluster.config import ClusterConfig
from instep_cluster.process.failures import StallError, explain
from instep_cluster.process.machine import OomWatch, full_disks
from instep_cluster.process.threads import first_of, in_background, off_loop
from instep_cluster.supervision.placement import Placement, rank_resources
from instep_core.config import EngineConfig
from instep_core.errors import InstepError
from instep_core.messages import Load, WorkerInfo
from instep_core.protocol import PROTOCOL_ID
from instep_core.runtime.timers import awake_sleep, awake_timeout
from instep_router.config import HAND_OVER_SECONDS

HEARTBEAT_SECONDS = 1.0
# A process that is starting, or importing a large library, answers nothing for a while.
LOADING_TIMEOUT = 120.0
# What another process gets, beyond its own limits, to do its part.
GRACE_SECONDS = 5.0
# A worker that stops spends up to 20 s on writing its cache to disk, after its last step.
CLOSE_SECONDS = 25.0

logger = logging.getLogger(__name__)


class HungLoadError(StallError):
    """A worker answers, and its load has stopped."""


class Replica:
    """The supervisor's handle on one worker: it starts the ranks and checks their health."""

    def __init__(self, id: str, config: ClusterConfig, home: str, weights: str = "") -> None:
        self.id = id
        self.on_wants_successor: Callable[[], None] = lambda: None
        self.placement = Placement(rank_resources(config, home), config.engine)
        self.info: WorkerInfo | None = None
        self.load: Load | None = None
        self._config = config
        self._weights = weights
        self._ranks: list[ActorHandle[Any]] = []
        self._loaded = asyncio.Event()
        self._wait = min(HEARTBEAT_SECONDS, config.router.stall_timeout / 4)
        # The routers find a stall first, and so count their failovers under its name.
        self._timeout = config.router.stall_timeout + 2 * self._wait
        self._oom = OomWatch()
        self._heartbeats: dict[int, Heartbeat] = {}
        """The last of each rank."""

    async def spawn(self) -> ActorHandle[Any]:
        """Returns the actor that routers talk to."""
        self._ranks = await off_loop(
            lambda: list(map(self.spawn_rank, range(self._config.engine.ranks)))
        )
        return self._ranks[0]

    async def run(
        self, engine: EngineConfig, on_loaded: Callable[[], None], on_draining: Callable[[], None]
    ) -> None:
        """Returns once the worker has drained. Raises InstepError with whatever else ends it."""
        # A rank on another machine may run another version, which would misread our messages.
        for rank in range(len(self._ranks)):
            await self._call_with_timeout(rank, "greet", PROTOCOL_ID)
        followers = map(self._watch_follower, range(1, len(self._ranks)))
        await first_of(self._load_and_run(engine, on_loaded), self._watch(on_draining), *followers)
        if engine.kv_disk and self.info:
            await self._close()

    def drain(self, drain: Drain) -> None:
        self._ranks[0].drain.remote(drain)

    async def remove(self) -> None:
        for actor in self._ranks:
            in_background(lambda actor=actor: ray.kill(actor))  # type: ignore[misc]
        await self.placement.release()

    def spawn_rank(self, rank: int) -> ActorHandle[Any]:
        config, placement = self._config, self.placement
        needs = dict(placement.rank_resources)
        actor: Any = ray.remote(WorkerActor).options(
            name=None if rank else WORKER_PREFIX + self.id,
            namespace=config.namespace,
            num_cpus=needs.pop("CPU", 0),
            num_gpus=needs.pop("GPU", 0),
            resources=needs,
            scheduling_strategy=PlacementGroupSchedulingStrategy(
                placement.group, placement.bundles[rank]
            ),
        )
        return actor.remote(  # type: ignore[no-any-return]
            self._name(rank),
            config.log_format,
            config.router.stall_timeout,
            config.drain_timeout,
            config.prefill_only,
            config.namespace,
        )

    async def _close(self) -> None:
        try:
            async with awake_timeout(CLOSE_SECONDS):
                await self._call(0, "close")
        except TimeoutError:
            logger.warning(
                "%s had not written all of its cache to disk after %g s.", self.id, CLOSE_SECONDS
            )

    def _name(self, rank: int) -> str:
        return f"{self.id}/rank-{rank}" if rank else self.id

    async def _call(self, rank: int, method: str, *arguments: object) -> Any:
        try:
            return await getattr(self._ranks[rank], method).remote(*arguments)
        except RayError as error:
            at_home = self._config.workers_are_local
            raise explain(
                error,
                f"The process of {self._name(rank)}",
                oom_killed=self._oom.killed() if at_home else None,
                full_disks=self._disks_of(rank),
            ) from error

    def _disks_of(self, rank: int) -> str:
        if self._config.workers_are_local:
            return full_disks()
        return self._heartbeats[rank].full_disks if rank in self._heartbeats else ""

    async def _call_with_timeout(self, rank: int, method: str, *arguments: object) -> Any:
        """For a call that a healthy rank answers soon."""

        async def time_out() -> NoReturn:
            await first_of(self._loaded.wait(), awake_sleep(LOADING_TIMEOUT - self._timeout))
            await awake_sleep(self._timeout)
            silence = f"{self._name(rank)} does not answer: it hangs, or is cut off."
            raise StallError(f"{silence} {self._disks_of(rank)}".strip())

        return await first_of(self._call(rank, method, *arguments), time_out())

    async def _load_and_run(self, engine: EngineConfig, on_loaded: Callable[[], None]) -> None:
        async def lead() -> None:
            self.info = await self._call(0, "load", engine, self._weights)
            self._loaded.set()
            on_loaded()
            await asyncio.Event().wait()

        async def follow(rank: int) -> None:
            try:
                await self._call(rank, "follow", engine, rank, address)
            except InstepError:
                # Rank 0 reports why a start failed, whichever rank it failed on.
                await first_of(self._loaded.wait(), awake_sleep(GRACE_SECONDS))
                raise

        address = await self._call(0, "open_rendezvous") if len(self._ranks) > 1 else None
        await first_of(lead(), *map(follow, range(1, len(self._ranks))))

    async def _watch(self, on_draining: Callable[[], None]) -> None:
        stall_timeout = self._config.router.stall_timeout
        draining = False
        while True:
            heartbeat = await self._heartbeat(0)
            self.load = heartbeat.load
            if heartbeat.load and heartbeat.load.stalled_seconds > self._timeout:
                raise StallError(
                    f"{self.id} had work and computed nothing for {stall_timeout:g} s. Its device "
                    "may be faulty, or its machine swapping. If neither, raise --stall-timeout."
                )
            idle = min(each.idle_seconds for each in self._heartbeats.values())
            if idle > self._config.load_timeout:
                raise HungLoadError(
                    f"{self.id} has loaded nothing for {self._config.load_timeout:g} s. Its "
                    "storage, network or device may hang. If not, raise --load-timeout."
                )
            if (left := heartbeat.drain_seconds) is not None:
                if not draining:
                    draining = True
                    on_draining()
                if not heartbeat.routers or left + HAND_OVER_SECONDS + GRACE_SECONDS < 0:
                    return
            elif heartbeat.wants_successor:
                self.on_wants_successor()

    async def _watch_follower(self, rank: int) -> NoReturn:
        while True:
            await self._heartbeat(rank)

    async def _heartbeat(self, rank: int) -> Heartbeat:
        heartbeat: Heartbeat = await self._call_with_timeout(rank, "heartbeat", self._wait)
        self._heartbeats[rank] = heartbeat
        if rank == 0:
            self._oom.note_alive()
        return heartbeat
