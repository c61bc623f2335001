"""Keeps a number of workers running: replaces, drains, adds and removes them."""

import asyncio
import itertools
import logging
import time
from dataclasses import dataclass, field, replace
from typing import NoReturn

from ray.exceptions import RayError

from instep_cluster.actors.roster import Fault, Roster
from instep_cluster.config import MAX_WORKERS, ClusterConfig, NoRoomError
from instep_cluster.process.failures import StallError, one_line
from instep_cluster.process.threads import first_of
from instep_cluster.supervision.backoff import Backoff
from instep_cluster.supervision.replica import Replica
from instep_cluster.supervision.room import Tenant, cache_for_new_workers
from instep_core.config import EngineConfig
from instep_core.errors import InstepError, InvalidRequestError, UnavailableError
from instep_core.messages import Load, WorkerInfo
from instep_workers.hardware import host

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Place:
    """Holds one worker after another, until it is told to leave."""

    optional: bool
    """Whether it is given up if its first worker finds no room."""
    cache_tokens: int | None = None
    """Set where memory was left only for a smaller cache than the first workers have."""
    task: asyncio.Task[None] = field(init=False)
    replica: Replica | None = None
    refusal: NoRoomError | None = None
    tried: asyncio.Event = field(default_factory=asyncio.Event)
    leaving: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def loaded(self) -> bool:
        return bool(self.replica and self.replica.info)

    @property
    def load(self) -> Load | None:
        return self.replica.load if self.replica else None


class Fleet:
    def __init__(self, config: ClusterConfig, home: str, roster: Roster, name: str) -> None:
        self._config = config
        self._home = home
        self._roster = roster
        # A replacement gets a new id, so nothing of a dead worker's can pass for its own.
        self._ids = (f"{name}-{number}" for number in itertools.count())
        self._places: list[_Place] = []
        self._engines: dict[str, EngineConfig] = {}
        """For later workers on each node, once one has loaded there."""
        self._first: WorkerInfo | None = None
        self._placed = asyncio.Event()
        self._started = asyncio.Event()
        self._failure: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self._stopping = False

    def ready(self) -> list[str]:
        return [place.replica.id for place in self._staying() if place.replica and place.loaded]

    def loads(self) -> list[Load | None]:
        """None for each worker that is starting."""
        return [place.load for place in self._staying()]

    async def run(self) -> None:
        """Raises InstepError if the first workers cannot start. Cancelling it removes all."""
        try:
            await self._add(self._config.workers)
            self._placed.set()
            await self._failure
        finally:
            self._stopping = True
            tasks = [place.task for place in self._places]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def until_started(self) -> None:
        await self._started.wait()

    async def scale(self, workers: int) -> None:
        """Returns once new workers have their room, or old ones have been told to drain."""
        fewest, most = self._config.autoscale or (1, MAX_WORKERS)
        if not fewest <= workers <= most:
            flags = " by --min-workers and --max-workers" if self._config.autoscale else ""
            raise InvalidRequestError(
                f"workers is {workers}; expected {fewest} to {most}{flags}.", "workers"
            )
        if self._stopping or not self._started.is_set():
            raise UnavailableError("The server is starting or stopping, and cannot scale now.")
        places = self._staying()
        cache_tokens = self._find_memory(workers - len(places))
        logger.info("Scaling from %d to %d workers.", len(places), workers)
        # Of equally idle ones the newest leaves, whose cache holds the least.
        for place in sorted(places, key=_worth, reverse=True)[workers:]:
            place.leaving.set()
        await self._add(workers - len(places), cache_tokens)

    async def stop(self) -> None:
        self._stopping = True
        for place in self._places:
            place.leaving.set()
        await asyncio.gather(*(place.task for place in self._places), return_exceptions=True)

    def _staying(self) -> list[_Place]:
        return [place for place in list(self._places) if not place.leaving.is_set()]

    def _find_memory(self, count: int) -> int | None:
        """Returns the size of the new workers' caches, if it must be smaller than the first's."""
        engine = self._config.engine
        if count <= 0 or not (self._config.workers_at_home and engine.device == "cpu"):
            return None
        assert self._first is not None
        tenants = [Tenant(place.cache_tokens, place.load) for place in self._staying()]
        return cache_for_new_workers(count, self._first, tenants, engine, host.free_memory())

    async def _add(self, count: int, cache_tokens: int | None = None) -> None:
        self._config.check_gpus(len(self._staying()) + count)
        places = [self._open(cache_tokens, optional=True) for _ in range(count)]
        for place in places:
            await place.tried.wait()
        if refusal := next((place.refusal for place in places if place.refusal), None):
            # A refused order changes nothing.
            for place in places:
                place.leaving.set()
            raise refusal

    def _open(self, cache_tokens: int | None, *, optional: bool) -> _Place:
        def close(task: asyncio.Task[None]) -> None:
            self._places.remove(place)
            place.tried.set()
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        place = _Place(optional, cache_tokens)
        self._places.append(place)
        place.task = asyncio.create_task(self._keep(place))
        place.task.add_done_callback(close)
        return place

    async def _keep(self, place: _Place) -> None:
        backoff = Backoff()
        while not place.leaving.is_set():
            born = time.monotonic()
            try:
                await self._live(place)
            except InstepError as failure:
                if isinstance(failure, NoRoomError) and place.optional and not place.tried.is_set():
                    place.refusal = failure
                    return
                if not self._started.is_set():
                    raise
                if place.leaving.is_set():
                    logger.warning("%s", failure)
                    return
                delay = backoff.after_death(time.monotonic() - born)
                logger.warning(
                    "%s Starting another%s.", failure, f" in {delay:g} s" if delay else ""
                )
                await first_of(place.leaving.wait(), asyncio.sleep(delay))

    async def _live(self, place: _Place) -> None:
        replica = place.replica = Replica(next(self._ids), self._config, self._home)
        fault: Fault | None = None
        try:
            await first_of(self._serve(place, replica), self._leave(place, replica))
            logger.info("%s has left.", replica.id)
        except InstepError as failure:
            fault = "stall" if isinstance(failure, StallError) else "crash"
            raise
        except RayError as error:
            raise InstepError(f"Ray could not start {replica.id}: {one_line(error)}") from error
        finally:
            place.replica = None
            self._roster.remove(replica.id, fault)
            await replica.remove()

    async def _serve(self, place: _Place, replica: Replica) -> None:
        await replica.placement.claim(self._config.placement_timeout)
        place.tried.set()
        # The first workers share each machine's cores and memory, so all must know who is where.
        await self._placed.wait()
        node = replica.placement.node
        later = self._started.is_set() and node in self._engines
        engine = self._engines[node] if later else self._first_engine(node)
        if place.cache_tokens:
            engine = replace(engine, cache_tokens=place.cache_tokens)

        def on_loaded() -> None:
            assert replica.info is not None
            self._first = self._first or replica.info
            self._engines.setdefault(node, replacement_config(engine, replica.info))
            if self._started.is_set():
                logger.info("%s is ready.", replica.id)
            elif all(other.loaded for other in self._staying()):
                self._started.set()

        def on_draining() -> None:
            logger.info("%s is draining.", replica.id)
            if not place.leaving.is_set():
                # An administrator drained it, which leaves the number of workers as it is.
                place.leaving.set()
                self._open(place.cache_tokens, optional=False)

        self._roster.add(replica.id, await replica.spawn())
        await replica.run(engine, on_loaded, on_draining)

    async def _leave(self, place: _Place, replica: Replica) -> None:
        await place.leaving.wait()
        if replica.info:
            replica.drain()
            await asyncio.Event().wait()

    def _first_engine(self, node: str) -> EngineConfig:
        if self._config.workers_at_home:
            return self._config.engine
        placements = (place.replica.placement for place in self._places if place.replica)
        sharing = sum(placement.node == node for placement in placements)
        return replace(self._config.engine, host_workers=sharing)


def replacement_config(config: EngineConfig, first: WorkerInfo) -> EngineConfig:
    """The other workers have filled their shares by then, so what is free is not shared again."""
    if config.device == "cuda":
        return config  # Each rank has a card to itself.
    # A model with only sliding layers may serve more than its cache, which a fixed size would end.
    cache_tokens = first.cache_tokens if first.max_context <= first.cache_tokens else None
    return replace(config, host_workers=1, threads=first.threads, cache_tokens=cache_tokens)


def _worth(place: _Place) -> tuple[bool, int]:
    return place.loaded, place.load.running + place.load.waiting if place.load else 0
