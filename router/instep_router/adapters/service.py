"""Finds, loads and unloads a model's adapters, the same for every frontend."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from functools import partial

from instep_core.checkpoint.adapter_files import read_adapter
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.errors import (
    ConfigError,
    InstepError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    quote,
)
from instep_router.adapters.checking import check_on_worker
from instep_router.adapters.flags import Flags
from instep_router.adapters.names import declared_sources
from instep_router.adapters.recovery import Recovery
from instep_router.adapters.roster import SECTION, Adapter, Roster
from instep_router.adapters.snapshots import Snapshots
from instep_router.config import RouterConfig
from instep_router.dispatch.pool import WorkerPool
from instep_router.observability.metrics import Metrics
from instep_router.registry.registry import BlobGoneError, Registry

logger = logging.getLogger(__name__)

MAX_LOADS = 64
"""Running or waiting, in one router."""
MAX_SOURCE_CHARACTERS = 4096
_LOADS_AT_ONCE = 2
_MAX_REPLACEMENTS = 3
"""How often a request starts over because its adapter was replaced while it was being read."""


class Adapters:
    """The adapters of one model. Names are in the registry, which all of its routers share.

    A load reads the source once. From then on everything goes by the snapshot's digest.
    """

    def __init__(
        self,
        config: RouterConfig,
        files: ModelFiles,
        registry: Registry,
        pool: WorkerPool,
        metrics: Metrics,
    ) -> None:
        self._config = config
        self._files = files
        self.supported = not files.pooling
        self._registry = registry
        self._pool = pool
        self._changes = metrics.adapter_changes
        self._turns = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._loads = 0
        self.snapshots = Snapshots(config.lora_store_size, lambda: registry[SECTION].blobs)
        pool.dispatcher.adapter_content = self.snapshots.content
        registry.on_change.append(self.snapshots.sweep)
        self._recovery = Recovery(registry, self.snapshots, config.lora_store_size)
        self.flags = Flags(declared_sources(config), registry, pool, self)
        registry.after_poll += (self._recovery.restore, self.flags.follow)

    @property
    def roster(self) -> Roster:
        """This router's copy. `refresh` brings it up to date."""
        return Roster(self._registry[SECTION], self._recovery.pending.values())

    def __contains__(self, name: str) -> bool:
        return self.roster.get(name) is not None

    async def refresh(self) -> None:
        await self._registry.refresh()

    async def find(self, name: str) -> Adapter | None:
        """What the name stands for now, whichever router loaded it."""
        if self._is_base(name):
            return None
        await self.refresh()
        return self.roster.get(name)

    @contextlib.asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[str]:
        """The digest that a request's `model` stands for, with its snapshot at hand.

        It is empty for the base model.
        """
        if self._is_base(name):
            yield ""
            return
        digest = await self._acquire(name)
        try:
            yield digest
        finally:
            self.snapshots.release(digest)

    async def load(self, name: str, source: str, *, in_place: bool) -> Adapter:
        """Nothing changes until a worker has accepted the adapter, and the store has all of it."""
        if not source.strip() or "\0" in source or len(source) > MAX_SOURCE_CHARACTERS:
            raise InvalidRequestError(
                "lora_path is empty, or is no path; expected a folder or a GGUF file on the "
                "router's machine, or a name on the hub.",
                "lora_path",
            )
        if self._loads >= MAX_LOADS:
            raise OverloadedError(f"{MAX_LOADS} adapters are being loaded, which is the limit.")
        self._loads += 1
        try:
            async with self._turns, self.read(name, source, declared=False) as adapter:
                await self._registry.read()
                self.roster.check_room(name)
                if not in_place:
                    self.roster.check_free(name, adapter.digest)
                await self.check(adapter.digest)
                async with self.stored(adapter):
                    await self._registry.update(
                        SECTION, lambda old: Roster(old).loading(adapter, in_place=in_place)
                    )
        except InstepError as error:
            self._changes.labels("failed").inc()
            if isinstance(error, ConfigError):
                raise InvalidRequestError(str(error), "lora_path") from None
            raise
        finally:
            self._loads -= 1
        self._changes.labels("loaded").inc()
        logger.info("Loaded an adapter", extra={"adapter": name, "digest": adapter.digest})
        return adapter

    async def unload(self, name: str) -> None:
        await self._recovery.unload(name)
        self._changes.labels("unloaded").inc()
        logger.info("Unloaded an adapter", extra={"adapter": name})

    @contextlib.asynccontextmanager
    async def read(self, name: str, source: str, *, declared: bool) -> AsyncIterator[Adapter]:
        """Its snapshot is at hand inside the block."""
        if not self.supported:
            raise ConfigError(
                f"{self._config.model_name!r} embeds or reranks, and takes no adapters. Merge the "
                "adapter into it."
            )
        snapshot = await asyncio.to_thread(
            read_adapter, source, self._files, self._config.model_names
        )
        digest, size, limit = snapshot.digest, len(snapshot.data), self._config.lora_store_size
        if size > limit:
            raise ConfigError(f"The adapter takes {size} bytes, and --lora-store-size is {limit}.")
        await self.snapshots.acquire(digest, size, partial(_whole, snapshot.data))
        del snapshot
        try:
            yield Adapter(name, digest, size, time.time(), declared)
        finally:
            self.snapshots.release(digest)

    async def check(self, digest: str) -> None:
        await check_on_worker(self._pool, digest, self._config.command_timeout)

    def stored(self, adapter: Adapter) -> contextlib.AbstractAsyncContextManager[None]:
        data = self.snapshots[adapter.digest].data
        return self._registry.uploaded(adapter.digest, data, self._config.lora_store_size)

    def _is_base(self, name: str) -> bool:
        return not name or name in self._config.model_names

    async def _acquire(self, name: str) -> str:
        await self.refresh()
        replacements = 0
        while adapter := self.roster.get(name):
            chunks = partial(self._registry.download, adapter.digest, adapter.size)
            try:
                await self.snapshots.acquire(adapter.digest, adapter.size, chunks)
            except BlobGoneError:
                if (replacements := replacements + 1) > _MAX_REPLACEMENTS:
                    raise
                await self._registry.read()
            else:
                return adapter.digest
        raise ModelNotFoundError(f"The adapter {quote(name)} has been unloaded.", "model")


async def _whole(data: bytes) -> AsyncIterator[bytes]:
    yield data
