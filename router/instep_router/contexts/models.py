"""Which of the served models a context belongs to."""

import asyncio
from dataclasses import replace

from instep_core.errors import ConflictError
from instep_router.catalog import Catalog
from instep_router.contexts import format
from instep_router.contexts.context import StoredContext
from instep_router.router import Router


class ContextModels:
    """Reads and writes contexts, each against the tokenizer of its own model."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._digests: dict[Router, asyncio.Task[str]] = {}

    async def new(self, model: str, cache_salt: str) -> StoredContext:
        config = (await self._catalog.find(model)).config
        adapter = "" if model in config.model_names else model
        return StoredContext(cache_salt=cache_salt, model=config.model_name, adapter=adapter)

    async def router(self, context: StoredContext) -> Router:
        """A server's only model takes every context, so that they outlive a change of its name."""
        return await self._catalog.find(context.model if len(self._catalog.names) > 1 else "")

    async def load(self, name: str, data: bytes) -> StoredContext:
        written_for, context = format.load(name, data)
        if not context.model and len(self._catalog.names) > 1:  # From a server that had one.
            context = replace(context, model=await self._first_with(written_for))
        if written_for != await self._vocabulary(await self.router(context)):
            raise ConflictError(
                f"The stored context {name!r} holds the tokens of another model's tokenizer. "
                "Serve that model, or delete the context. In Redis, give each server a database "
                "of its own."
            )
        return context

    async def dump(self, context: StoredContext) -> bytes:
        return format.dump(context, await self._vocabulary(await self.router(context)))

    async def _first_with(self, vocabulary: str) -> str:
        for router in self._catalog.routers:
            if not router.pooling and await self._vocabulary(router) == vocabulary:
                return router.config.model_name
        return ""

    async def _vocabulary(self, router: Router) -> str:
        """Worked out at first use, so that it does not slow the start."""
        if router not in self._digests:
            work = asyncio.to_thread(format.vocabulary_digest, router.tokenizer)
            self._digests[router] = asyncio.create_task(work)
        return await asyncio.shield(self._digests[router])
