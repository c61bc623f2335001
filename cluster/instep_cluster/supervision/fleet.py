"""Keeps a number of workers running: replaces, drains, adds and removes them."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import NoReturn

from ray.exceptions import RayError

from instep_cluster.actors.membership import Fault, Membership
from instep_cluster.actors.weights_order import Weights
from instep_cluster.actors.worker_actor import Drain
from instep_cluster.config import MAX_WORKERS, ClusterConfig, NoRoomError
from instep_cluster.process.failures import StallError, one_line
from instep_cluster.process.threads import first_of
from instep_cluster.supervision.backoff import Backoff
from instep_cluster.supervision.replica import HungLoadError, Replica
from instep_cluster.supervision.room import (
    LocalWorker,
    cache_for_new_workers,
    still_to_take,
    successor_fits,
)
from instep_cluster.supervision.slot import Slot
from instep_cluster.supervision.succession import Succession
from instep_core.config import EngineConfig
from instep_core.errors import InstepError, InvalidRequestError, UnavailableError
from instep_core.messages import Load, WorkerInfo
from instep_workers.hardware import host

logger = logging.getLogger(__name__)


class Fleet:
    """The set of worker replicas that this process runs, one in each slot.

    Those of `--prefill-workers` are placed, replaced and drained like the rest, and never scaled.
    """

    def __init__(
        self,
        config: ClusterConfig,
        home: str,
        membership: Membership,
        name: str,
        neighbours: Callable[[str], Awaitable[int]] | None = None,
        others: Callable[[], Iterable["Fleet"]] = tuple,
    ) -> None:
        """`neighbours` counts the workers that other models have on a node. `others` are theirs."""
        self._others = others
        self._neighbours = neighbours
        self._config = config
        self._home = home
        self._membership = membership
        # A replacement gets a new id, so nothing of a dead worker's can pass for its own.
        self._ids = {
            prefill_only: map(f"{prefix}-{{}}".format, itertools.count())
            for prefill_only, prefix in ((False, name), (True, _prefill_name(name)))
        }
        self.weights = Weights()
        """Those that a new slot gets."""
        self._slots: list[Slot] = []
        self._succession = Succession(self._open, self._fits_beside)
        self._drains: set[asyncio.Task[None]] = set()
        self._engines: dict[tuple[str, bool], EngineConfig] = {}
        """For later workers on each node and of each kind, once one has loaded there."""
        self._first: WorkerInfo | None = None
        self._placed = asyncio.Event()
        self._started = asyncio.Event()
        self._failure: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self._stopping = False

    def ready(self) -> list[str]:
        return [slot.replica.id for slot in self._staying() if slot.replica and slot.loaded]

    def loads(self) -> list[Load | None]:
        """Of the workers that scale. None for each that is starting."""
        return [slot.load for slot in self._scaled()]

    async def run(self) -> None:
        """Raises InstepError if the first workers cannot start. Cancelling it removes all."""
        try:
            config = self._config
            config.check_gpus(config.workers)
            await self._add(
                [config] * config.workers + [config.prefill_pool] * config.prefill_workers
            )
            self._placed.set()
            await self._failure
        finally:
            self._stopping = True
            tasks = [*self._drains, *(slot.task for slot in self._slots)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def workers_on(self, node: str) -> int:
        return sum(slot.replica.placement.node == node for slot in self._slots if slot.replica)

    def unfilled_bytes(self) -> int:
        """The host memory that its workers have yet to take, as their caches fill."""
        return sum(map(self._unfilled, self._slots))

    def gpus(self) -> int:
        engines = (slot.config.engine for slot in self._slots)
        return sum(engine.ranks for engine in engines if engine.device == "cuda")

    async def until_placed(self) -> None:
        await self._placed.wait()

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
        async with self._succession.turn:
            slots = self._scaled()
            cache_tokens = self._find_memory(workers - len(slots))
            logger.info("Scaling from %d to %d workers.", len(slots), workers)
            # Of equally idle ones the newest leaves, whose cache holds the least.
            for slot in sorted(slots, key=_keep_priority, reverse=True)[workers:]:
                slot.leaving.set()
            self._config.check_gpus(workers)
            await self._add([self._config] * (workers - len(slots)), cache_tokens)

    def adopt(self, weights: Weights) -> bool:
        """Whether every worker has these weights. If so, those that are added get them too."""
        if all(slot.weights == weights for slot in self._staying()):
            self.weights = weights
            return True
        return False

    async def replace_one(self, weights: Weights) -> None:
        """Replaces a worker that has other weights. Raises InstepError if the new cannot load."""
        if stale := [slot for slot in self._staying() if slot.weights != weights]:
            await self._succession.replace(min(stale, key=_keep_priority), weights)
            self.weights = weights

    async def stop(self) -> None:
        self._stopping = True
        for slot in self._slots:
            if slot.leaving.is_set() and slot.replica and slot.loaded:
                slot.replica.drain(Drain())  # It may have been given longer.
            slot.leave(Drain())
        await asyncio.gather(*(slot.task for slot in self._slots), return_exceptions=True)

    def _staying(self) -> list[Slot]:
        return [slot for slot in list(self._slots) if not slot.leaving.is_set()]

    def _scaled(self) -> list[Slot]:
        return [slot for slot in self._staying() if slot.config is self._config]

    def _find_memory(self, count: int) -> int | None:
        """Returns the size of the new workers' caches, if it must be smaller than the first's."""
        engine = self._config.engine
        if count <= 0 or not (self._config.workers_are_local and engine.device == "cpu"):
            return None
        assert self._first is not None
        existing, free = self._memory()
        return cache_for_new_workers(count, self._first, existing, engine, free)

    def _fits_beside(self, old: Slot) -> bool:
        """Whether this machine has room for its successor. Elsewhere, Ray will say."""
        config, engine = self._config, old.config.engine
        if not config.workers_are_local:
            return True
        if engine.device == "cuda":
            used = sum(fleet.gpus() for fleet in (self, *self._others()))
            return used + engine.ranks <= config.local_gpus
        assert self._first and old.replica and old.replica.info
        others, free = self._memory(without=old)
        return successor_fits(old.replica.info, self._first, others, engine, free)

    def _memory(self, without: Slot | None = None) -> tuple[list[LocalWorker], int]:
        """The workers that scale, and what prefill workers and other models leave them free."""
        assert self._first is not None
        scaled = [slot for slot in self._scaled() if slot is not without]
        rest = (slot for slot in self._staying() if slot not in scaled and slot is not without)
        free = host.free_memory() - sum(map(self._unfilled, rest))
        free -= sum(fleet.unfilled_bytes() for fleet in self._others())
        return [LocalWorker(slot.cache_tokens, slot.load) for slot in scaled], free

    def _unfilled(self, slot: Slot) -> int:
        engine = slot.config.engine
        if engine.device != "cpu" or slot.leaving.is_set():
            return 0
        if (info := (slot.replica and slot.replica.info) or self._first) is None:
            return engine.memory_share or 0  # Its model is still loading.
        return int(still_to_take(LocalWorker(None, slot.load), info, engine))

    async def _add(self, configs: list[ClusterConfig], cache_tokens: int | None = None) -> None:
        slots = [
            Slot(config=config, weights=self.weights, cache_tokens=cache_tokens, optional=True)
            for config in configs
        ]
        for slot in slots:
            self._open(slot)
        for slot in slots:
            await slot.tried.wait()
        if refusal := next((slot.refusal for slot in slots if slot.refusal), None):
            # A refused request to scale changes nothing.
            for slot in slots:
                slot.leaving.set()
            raise refusal

    def _open(self, slot: Slot) -> None:
        def close(task: asyncio.Task[None]) -> None:
            self._slots.remove(slot)
            slot.tried.set()
            slot.settled.set()
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        if self._stopping:
            slot.leaving.set()
        self._slots.append(slot)
        slot.task = asyncio.create_task(self._keep_running(slot))
        slot.task.add_done_callback(close)

    async def _keep_running(self, slot: Slot) -> None:
        backoff = Backoff()
        if slot.after:
            await asyncio.wait([slot.after.task])
            slot.after = None
        while not slot.leaving.is_set():
            started_at = time.monotonic()
            try:
                await self._run_once(slot)
            except InstepError as failure:
                if isinstance(failure, NoRoomError) and slot.optional and not slot.tried.is_set():
                    slot.refusal = failure
                    return
                # Ray may be slow to free the room of the worker before, which is no failed load.
                if slot.on_trial and not isinstance(failure, NoRoomError):
                    slot.failure = failure
                    return
                if not (self._started.is_set() or isinstance(failure, HungLoadError)):
                    raise
                if slot.leaving.is_set():
                    logger.warning("%s", failure)
                    return
                delay = backoff.after_death(time.monotonic() - started_at)
                logger.warning(
                    "%s Starting another%s.", failure, f" in {delay:g} s" if delay else ""
                )
                await first_of(slot.leaving.wait(), asyncio.sleep(delay))

    async def _run_once(self, slot: Slot) -> None:
        worker_id = next(self._ids[slot.config.prefill_only])
        replica = slot.replica = Replica(worker_id, slot.config, self._home, slot.weights.id)
        replica.on_wants_successor = lambda: self._drain_after_successor(slot)
        fault: Fault | None = None
        try:
            await first_of(self._serve(slot, replica), self._leave(slot, replica))
            logger.info("%s has left.", replica.id)
        except InstepError as failure:
            fault = "stall" if isinstance(failure, StallError) else "crash"
            raise
        except RayError as error:
            raise InstepError(f"Ray could not start {replica.id}: {one_line(error)}") from error
        finally:
            slot.replica = None
            self._membership.remove(replica.id, fault)
            await replica.remove()

    async def _serve(self, slot: Slot, replica: Replica) -> None:
        await replica.placement.claim(self._config.placement_timeout)
        slot.tried.set()
        # The first workers share each machine's cores and memory, so all must know who is where.
        await self._placed.wait()
        node = replica.placement.node
        kind = node, slot.config.prefill_only
        later = self._started.is_set() and kind in self._engines
        engine = (
            self._engines[kind] if later else await self._first_engine(slot.config.engine, node)
        )
        if slot.cache_tokens:
            engine = replace(engine, cache_tokens=slot.cache_tokens)

        def on_loaded() -> None:
            assert replica.info is not None
            if slot.config is self._config:
                self._first = self._first or replica.info
            self._engines.setdefault(kind, replacement_config(engine, replica.info))
            slot.on_trial = False
            slot.settled.set()
            if self._started.is_set():
                logger.info("%s is ready.", replica.id)
            elif all(other.loaded for other in self._staying()):
                self._started.set()

        def on_draining() -> None:
            logger.info("%s is draining.", replica.id)
            if not slot.leaving.is_set():
                # An administrator drained it, which leaves the number of workers as it is.
                slot.leaving.set()
                if not slot.has_successor:
                    self._open(slot.like())

        self._membership.add(replica.id, await replica.spawn())
        await replica.run(engine.with_weights(slot.weights.source), on_loaded, on_draining)

    def _drain_after_successor(self, slot: Slot) -> None:
        async def drain() -> None:
            try:
                await self._succession.replace(slot, slot.weights)
            except InstepError as failure:
                logger.warning("A drained worker's successor did not start: %s", failure)

        task = asyncio.create_task(drain())
        self._drains.add(task)
        task.add_done_callback(self._drains.discard)

    async def _leave(self, slot: Slot, replica: Replica) -> None:
        await slot.leaving.wait()
        if replica.info:
            replica.drain(slot.drain)
            await asyncio.Event().wait()

    async def _first_engine(self, engine: EngineConfig, node: str) -> EngineConfig:
        if self._config.workers_are_local:
            return engine
        others = await self._neighbours(node) if self._neighbours else 0
        return replace(engine, host_workers=self.workers_on(node) + others)


def replacement_config(config: EngineConfig, first: WorkerInfo) -> EngineConfig:
    """The other workers have filled their shares by then, so what is free is not shared again."""
    if config.device == "cuda":
        return config  # Each rank has a GPU to itself.
    # A model with only sliding layers may serve more than its cache, which a fixed size would end.
    cache_tokens = first.cache_tokens if first.max_context <= first.cache_tokens else None
    return replace(
        config,
        host_workers=1,
        threads=first.threads,
        cache_tokens=cache_tokens,
        usual_lora_memory=first.adapter_memory,
    )


def _prefill_name(name: str) -> str:
    return "prefill" if name == "worker" else f"prefill-{name.removeprefix('worker-')}"


def _keep_priority(slot: Slot) -> tuple[bool, int]:
    return slot.loaded, slot.load.running + slot.load.waiting if slot.load else 0
