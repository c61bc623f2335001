"""The one worker of an `LLM`, which another replaces when new weights are loaded."""

import asyncio
import gc
import itertools
import math
from dataclasses import replace

import torch

from instep._local.link import LocalLink
from instep_core.config import EngineConfig
from instep_core.errors import ConflictError, InstepError, InvalidRequestError
from instep_router.new_weights import load_failed
from instep_router.router import Router
from instep_workers.hardware import devices, host
from instep_workers.worker import Worker

_TRIES_TO_FREE = 20


def start_worker(engine: EngineConfig) -> LocalLink:
    return LocalLink(Worker(engine, lease_seconds=math.inf))


class LocalWorker:
    """Keeps a worker attached to a router in this process, and is that router's `Control`."""

    def __init__(self, router: Router, engine: EngineConfig, link: LocalLink) -> None:
        self._router = router
        self._first = self._engine = engine
        self._ids = itertools.chain(["local"], map("local-{}".format, itertools.count(1)))
        self._links: dict[str, LocalLink] = {}
        self._change: asyncio.Task[None] | None = None
        self._closed = False
        self._attach(link)
        router.control = self

    async def drain(self, worker_id: str) -> None:
        raise _one_worker()

    async def scale(self, workers: int) -> None:
        raise _one_worker()

    async def load_weights(self, source: str) -> None:
        if self._change and not self._change.done():
            raise ConflictError("Other weights are being loaded. Try again when that has ended.")
        # A load cannot be stopped half way, so an interrupt only ends the wait for it.
        self._change = asyncio.create_task(self._switch(self._first.with_weights(source)))
        await asyncio.shield(self._change)

    async def close(self) -> None:
        self._closed = True
        try:
            await self._router.close()
            if self._change:
                await asyncio.gather(self._change, return_exceptions=True)
        finally:
            while self._links:
                self._links.popitem()[1].close()

    async def _switch(self, engine: EngineConfig) -> None:
        old = next(iter(self._links), None)
        beside = self._second_copy(old, engine) if old else engine
        if old and not beside:
            await self._retire(old)
        if (failure := await self._start(beside or engine)) is None:
            self._engine = engine
            if old and beside:
                await self._retire(old)
            return
        if not self._links and (again := await self._start(self._engine)):
            self._router.pool.vacancy.close()
            raise InstepError(
                f"The new weights could not be loaded: {failure} Nor could the old ones, which "
                f"had made room for them: {again} Call load_weights again."
            )
        raise load_failed(failure)

    def _second_copy(self, old: str, engine: EngineConfig) -> EngineConfig | None:
        """The settings of a worker that fits beside `old`. On a GPU, the cache takes all room."""
        info = self._links[old].info
        needed = engine.ranks * (info.fixed_bytes + info.cache_bytes) + (engine.kv_host_memory or 0)
        if devices.resolve_device(engine.device) != "cpu" or needed > host.free_memory():
            return None
        # Sized from what is free beside the old one, its cache would be smaller.
        fixed = 0 < info.max_context <= info.cache_tokens and not self._router.pooling
        return replace(engine, cache_tokens=info.cache_tokens) if fixed else engine

    async def _start(self, engine: EngineConfig) -> str | None:
        """Returns why it failed, as text: an exception would keep the half-loaded weights."""
        if self._closed:
            return "This LLM was closed."
        failure = None
        try:
            self._attach(await asyncio.to_thread(start_worker, engine))
        except Exception as error:
            failure = str(error) if isinstance(error, InstepError) else repr(error)
        if failure:
            _free_memory()
        return failure

    def _attach(self, link: LocalLink) -> None:
        self._links[worker_id := next(self._ids)] = link
        if not self._closed:
            self._router.pool.attach(worker_id, link.info, link)

    async def _retire(self, worker_id: str) -> None:
        await self._router.pool.drain(worker_id, math.inf, successor_within=math.inf)
        worker = self._links[worker_id].worker
        await asyncio.to_thread(self._links.pop(worker_id).close)
        # Its threads, and the task that read its reports, hold it for a moment more.
        for _ in range(_TRIES_TO_FREE):
            await asyncio.sleep(0.02)
            _free_memory()
            if worker() is None:
                break


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _one_worker() -> InvalidRequestError:
    return InvalidRequestError("An LLM has one worker, which cannot be drained or scaled.")
