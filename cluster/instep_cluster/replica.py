"""One worker's life: its placement and the actors of its ranks, which start and end together."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from instep_cluster.config import ClusterConfig
from instep_cluster.failures import StallError, explain
from instep_cluster.placement import Placement, rank_bundle
from instep_cluster.roster import WORKER_PREFIX
from instep_cluster.threads import first_of, in_background, off_loop
from instep_cluster.worker_actor import THREADS, Pulse, WorkerActor
from instep_core.config import EngineConfig
from instep_core.errors import InstepError
from instep_core.messages import Load, WorkerInfo

PULSE_SECONDS = 1.0
# A process that is starting, or importing a large library, answers nothing for a while.
LOADING_PATIENCE = 120.0
# What the routers get, after the drain, to move the requests that are left.
HAND_OVER_SECONDS = 5.0


class Replica:
    def __init__(self, id: str, config: ClusterConfig, home: str) -> None:
        self.id = id
        self.placement = Placement(rank_bundle(config, home), config.engine.ranks)
        self.info: WorkerInfo | None = None
        self.load: Load | None = None
        self._config = config
        self._ranks: list[ActorHandle[Any]] = []
        self._loaded = asyncio.Event()
        self._wait = min(PULSE_SECONDS, config.router.stall_timeout / 4)
        # The routers find a stall first, and so count their failovers under its name.
        self._patience = config.router.stall_timeout + 2 * self._wait

    async def spawn(self) -> ActorHandle[Any]:
        """Returns the actor that routers talk to."""
        self._ranks = await off_loop(
            lambda: list(map(self._spawn, range(self._config.engine.ranks)))
        )
        return self._ranks[0]

    async def run(
        self, engine: EngineConfig, on_loaded: Callable[[], None], on_draining: Callable[[], None]
    ) -> None:
        """Returns once the worker has drained. Raises InstepError with whatever else ends it."""
        followers = map(self._watch_follower, range(1, len(self._ranks)))
        await first_of(self._compute(engine, on_loaded), self._watch(on_draining), *followers)

    def drain(self) -> None:
        self._ranks[0].drain.remote()

    async def remove(self) -> None:
        for actor in self._ranks:
            in_background(lambda actor=actor: ray.kill(actor))  # type: ignore[misc]
        await self.placement.release()

    def _spawn(self, rank: int) -> ActorHandle[Any]:
        config, bundle = self._config, dict(self.placement.bundle)
        actor: Any = ray.remote(WorkerActor).options(
            name=None if rank else WORKER_PREFIX + self.id,
            num_cpus=bundle.pop("CPU", 0),
            num_gpus=bundle.pop("GPU", 0),
            resources=bundle,
            max_concurrency=THREADS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.placement.group, rank),
        )
        return actor.remote(  # type: ignore[no-any-return]
            self._name(rank), config.log_format, config.router.stall_timeout, config.drain_timeout
        )

    def _name(self, rank: int) -> str:
        return f"{self.id}/rank-{rank}" if rank else self.id

    async def _call(self, rank: int, method: str, *arguments: object) -> Any:
        try:
            return await getattr(self._ranks[rank], method).remote(*arguments)
        except RayError as error:
            raise explain(error, f"The process of {self._name(rank)}") from error

    async def _compute(self, engine: EngineConfig, on_loaded: Callable[[], None]) -> None:
        async def lead() -> None:
            self.info = await self._call(0, "load", engine)
            self._loaded.set()
            on_loaded()
            await asyncio.Event().wait()

        async def follow(rank: int) -> None:
            try:
                await self._call(rank, "follow", engine, rank, address)
            except InstepError:
                # Rank 0 reports why a start failed, whichever rank it failed on.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._loaded.wait(), HAND_OVER_SECONDS)
                raise

        address = await self._call(0, "meet") if len(self._ranks) > 1 else None
        await first_of(lead(), *map(follow, range(1, len(self._ranks))))

    async def _watch(self, on_draining: Callable[[], None]) -> None:
        stall_timeout = self._config.router.stall_timeout
        clock, give_up = asyncio.get_running_loop().time, None
        while True:
            pulse = await self._pulse(0)
            self.load = pulse.load
            if pulse.load and pulse.load.stalled_seconds > self._patience:
                raise StallError(
                    f"{self.id} finished no step for {stall_timeout:g} s. If its steps take that "
                    "long, raise --stall-timeout or lower --step-tokens."
                )
            if pulse.draining:
                if give_up is None:
                    give_up = clock() + self._config.drain_timeout + HAND_OVER_SECONDS
                    on_draining()
                if not pulse.routers or clock() > give_up:
                    return

    async def _watch_follower(self, rank: int) -> NoReturn:
        while True:
            await self._pulse(rank)

    async def _pulse(self, rank: int) -> Pulse:
        try:
            async with asyncio.timeout(max(self._patience, LOADING_PATIENCE)) as patience:

                async def lose_patience() -> None:
                    await self._loaded.wait()
                    patience.reschedule(asyncio.get_running_loop().time() + self._patience)
                    await asyncio.Event().wait()

                pulse: Pulse = await first_of(
                    self._call(rank, "pulse", self._wait), lose_patience()
                )
        except TimeoutError:
            raise StallError(
                f"{self._name(rank)} does not answer: it hangs, or is cut off."
            ) from None
        return pulse
