"""Keeps one router and its workers running, in a Ray that this process has already joined."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

import ray
from ray.exceptions import RayError, RayTaskError

from instep_cluster.actors import spawn_router, spawn_worker
from instep_cluster.backoff import Backoff
from instep_cluster.config import ClusterConfig
from instep_core.config import EngineConfig
from instep_core.errors import InstepError
from instep_core.messages import WorkerInfo

# What the router gets, after the drain, to close its connections.
CLOSE_SECONDS = 10.0

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, config: ClusterConfig, on_ready: Callable[[int, int], None]) -> None:
        """`on_ready` gets the HTTP and gRPC ports, once every worker has loaded."""
        self._config = config
        self._engine_config = config.engine
        self._on_ready = on_ready
        self._router = spawn_router()
        self._started: Awaitable[tuple[int, int]] = self._router.start.remote(config.router)
        # A replacement gets a new id, so nothing of a dead worker's can pass for its own.
        self._worker_ids: Iterator[str] = map("worker-{}".format, itertools.count())
        self._loaded: list[asyncio.Event] = [asyncio.Event() for _ in range(config.workers)]

    async def run(self, stop: asyncio.Event) -> None:
        """Serves until `stop` is set, then drains. Cancelling it skips the drain.

        Raises InstepError if the router dies or a first load fails.
        """
        duties = [self._stop_when(stop), self._watch_router()]
        duties += map(self._keep_worker, self._loaded)
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            # A worker's task also fails when the router does, but the router's says why.
            next(task for task in tasks if task in done).result()
        except RayError as error:
            raise _explain(error, "The router") from error
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _stop_when(self, stop: asyncio.Event) -> None:
        await stop.wait()
        if not any(loaded.is_set() for loaded in self._loaded):
            return
        timeout = self._config.drain_timeout
        logger.info("Draining for up to %g s. Signal again to stop at once.", timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout + CLOSE_SECONDS):
                await self._router.stop.remote(timeout)

    async def _watch_router(self) -> None:
        await self._started
        await self._router.watch.remote()

    async def _keep_worker(self, loaded: asyncio.Event) -> None:
        """Keeps one place filled, for as long as the cluster runs."""
        backoff = Backoff()
        for worker_id in self._worker_ids:
            born = time.monotonic()
            failure = await self._run_worker(worker_id, loaded)
            if not loaded.is_set():
                raise failure
            delay = backoff.after_death(lifetime=time.monotonic() - born)
            logger.warning("%s Starting another%s.", failure, f" in {delay:g} s" if delay else "")
            await asyncio.sleep(delay)

    async def _run_worker(self, worker_id: str, loaded: asyncio.Event) -> InstepError:
        """One worker's whole life. Returns what ended it."""
        actor = spawn_worker(worker_id)
        loading: Awaitable[WorkerInfo] = actor.load.remote(self._engine_config)
        ports = await self._started
        await self._router.expect.remote(worker_id)
        try:
            info = await loading
            await self._router.attach.remote(worker_id, info, actor)
            if loaded.is_set():
                logger.info("%s is ready.", worker_id)
            else:
                loaded.set()
                if all(other.is_set() for other in self._loaded):
                    self._engine_config = replacement_config(self._config.engine, info)
                    self._on_ready(*ports)
            await actor.watch.remote()
        except RayError as error:
            failure = _explain(error, f"The process of {worker_id}")
        ray.kill(actor)
        await self._router.detach.remote(worker_id)
        return failure


def replacement_config(config: EngineConfig, first: WorkerInfo) -> EngineConfig:
    """The other workers have filled their shares by then, so what is free is not shared again."""
    # A model with only sliding layers may serve more than its cache, which a fixed size would end.
    cache_tokens = first.cache_tokens if first.max_context <= first.cache_tokens else None
    return replace(config, host_workers=1, threads=first.threads, cache_tokens=cache_tokens)


def _explain(error: RayError, subject: str) -> InstepError:
    """Ray's own message is a traceback, or a page of guesses."""
    if not isinstance(error, RayTaskError):
        return InstepError(f"{subject} died: it crashed, was killed, or ran out of memory.")
    if isinstance(error.cause, InstepError):
        return error.cause
    return InstepError(f"{subject} failed with {type(error.cause).__name__}: {error.cause}")
