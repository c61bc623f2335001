"""Opens what the HTTP and gRPC frontends share beside the routers themselves."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from functools import partial
from typing import NamedTuple

from instep_core.errors import ConfigError
from instep_router.catalog import Catalog
from instep_router.config import RouterConfig
from instep_router.contexts.service import Contexts, open_contexts
from instep_router.contexts.store import StoreBackend
from instep_router.contexts.table_backend import TableBackend, TableCall, own_table
from instep_router.infill.service import Infill, Infills
from instep_router.observability.access_log import AccessLog
from instep_router.observability.traces import open_tracer
from instep_router.registry.table import RegistryTable
from instep_router.responses.store import ResponseStore
from instep_router.responses.table import ResponseTable
from instep_router.router import Router

logger = logging.getLogger(__name__)

SharedRegistries = Callable[[RouterConfig], TableCall]
"""Gives the table of each model's registry."""


class Services(NamedTuple):
    contexts: Contexts
    infills: Infills
    access_log: AccessLog
    responses: ResponseStore


async def open_services(
    catalog: Catalog,
    cleanup: AsyncExitStack,
    shared_table: TableCall | None = None,
    shared_responses: TableCall | None = None,
    shared_registries: SharedRegistries | None = None,
) -> Services:
    """Close `cleanup` after both frontends have stopped.

    Contexts, responses and registries are kept in Redis if the config names one, else in the
    shared tables, else in this process.
    """
    config = catalog.config
    backend: StoreBackend | None = TableBackend(shared_table, config) if shared_table else None
    responses = shared_responses or own_table(ResponseTable())
    if config.context_store is not None:
        # Redis's client takes 8 MiB and a tenth of a second to import.
        from instep_router.contexts.redis_backend import RedisBackend
        from instep_router.contexts.redis_link import RedisLink
        from instep_router.redis_registry import RedisRegistryTable
        from instep_router.responses.redis_table import RedisResponseTable

        redis = RedisLink(config.context_store)
        cleanup.push_async_callback(redis.close)
        await redis.start()
        responses = in_redis = RedisResponseTable(redis)
        backend = RedisBackend(redis, config, in_redis.make_room)
        shared_registries = partial(RedisRegistryTable, redis)
    for router in catalog.routers:
        table = shared_registries(router.config) if shared_registries else None
        try:
            await open_registry(router, cleanup, table)
        except ConfigError as error:
            if len(catalog.routers) == 1:
                raise
            logger.error("The model %r is not served. %s", router.config.model_name, error)
            await catalog.give_up(router)
    contexts = await open_contexts(catalog, cleanup, backend)
    infills = {router: await asyncio.to_thread(Infill, router) for router in catalog.routers}
    if tracer := await asyncio.to_thread(open_tracer):
        cleanup.push_async_callback(asyncio.to_thread, tracer.close)
    access_log = AccessLog(catalog.registry, tracer, catalog.names)
    saves = {r.config.model_name: r.metrics.response_saves for r in catalog.routers}
    store = ResponseStore(responses, config, saves)
    return Services(contexts, infills, access_log, store)


async def open_registry(
    router: Router, cleanup: AsyncExitStack, table: TableCall | None = None
) -> None:
    """Loads the adapters of `--lora` too. Without a `table`, it is kept in this process."""
    table = table or own_table(cleanup.enter_context(closing(RegistryTable())))
    await cleanup.enter_async_context(router.registry.kept_in(table))
    await router.adapters.flags.require()
