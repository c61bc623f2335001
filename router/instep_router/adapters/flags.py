"""Brings the adapters of `--lora` into the registry, and has a worker check each."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from instep_core.errors import ConfigError, InvalidRequestError, ModelNotFoundError, RetryableError
from instep_router.adapters.roster import SECTION, Adapter, Roster
from instep_router.dispatch.pool import WorkerPool
from instep_router.registry.registry import Registry

logger = logging.getLogger(__name__)


class Loader(Protocol):
    """The steps of a load, as `Adapters` takes them."""

    @property
    def roster(self) -> Roster: ...

    def read(
        self, name: str, source: str, *, declared: bool
    ) -> AbstractAsyncContextManager[Adapter]: ...

    def holding(self, name: str) -> AbstractAsyncContextManager[str]: ...

    async def check(self, digest: str) -> None: ...

    def stored(self, adapter: Adapter) -> AbstractAsyncContextManager[None]: ...


class Flags:
    """A router starts before its workers. A new name is served at once, and checked when one is
    ready. Other weights for a name wait for that check, so that a bad flag breaks nothing.
    """

    def __init__(
        self, sources: Mapping[str, str], registry: Registry, pool: WorkerPool, loader: Loader
    ) -> None:
        self._sources = sources
        self._registry = registry
        self._pool = pool
        self._loader = loader
        self._unchecked: set[str] = set()
        self._refusals: dict[str, ConfigError] = {}
        self._turn = asyncio.Lock()

    async def require(self) -> None:
        """Raises `ConfigError` if one is refused. What must wait is left to the registry's poll."""
        if not self._sources:
            return
        try:
            await self._registry.read()
            await self.follow(starting=True)
        except RetryableError as error:
            logger.warning("--lora waits. %s", error)
        for refusal in self._refusals.values():
            raise refusal

    async def follow(self, *, starting: bool = False) -> None:
        """Drops the flags of servers that have ended, and adds those of ours that are missing."""
        registry = self._registry
        async with self._turn:
            if self._loader.roster.has_ended(registry.launches):
                await registry.update(
                    SECTION, lambda old: Roster(old).forgetting_ended(registry.launches)
                )
            for name in self._sources:
                try:
                    await self._advance(name)
                except (ConfigError, InvalidRequestError) as error:
                    refusal = ConfigError(f"--lora {name}: {error}")
                    if starting:
                        raise refusal from None
                    if name not in self._refusals:
                        logger.error("%s", refusal)
                    self._refusals[name] = refusal

    async def _advance(self, name: str) -> None:
        if name in self._unchecked and not self._pool.admitting():
            return
        if name not in self._loader.roster.declared_by(self._registry.launch):
            await self._declare(name)
            self._refusals.pop(name, None)
        elif name in self._unchecked and name not in self._refusals:
            with contextlib.suppress(ModelNotFoundError):  # It has been unloaded since.
                async with self._loader.holding(name) as digest:
                    await self._loader.check(digest)
            self._unchecked.remove(name)

    async def _declare(self, name: str) -> None:
        loader, launch = self._loader, self._registry.launch
        async with loader.read(name, self._sources[name], declared=True) as adapter:
            news = loader.roster.is_news(adapter)
            if self._pool.admitting():
                await loader.check(adapter.digest)
                self._unchecked.discard(name)
            else:
                self._unchecked.add(name)
                if news and loader.roster.get(name):
                    return
            async with loader.stored(adapter) if news else contextlib.nullcontext():
                await self._registry.update(
                    SECTION, lambda old: Roster(old).declaring(adapter, launch)
                )
