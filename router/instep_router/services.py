"""Opens what the HTTP and gRPC frontends share beside the router itself."""

import asyncio
from contextlib import AsyncExitStack
from typing import NamedTuple

from instep_router.contexts.service import Contexts, open_contexts
from instep_router.contexts.table_backend import TableCall
from instep_router.infill.service import Infill
from instep_router.observability.access_log import AccessLog
from instep_router.observability.traces import open_tracer
from instep_router.router import Router


class Services(NamedTuple):
    contexts: Contexts
    infill: Infill
    access_log: AccessLog


async def open_services(
    router: Router, cleanup: AsyncExitStack, shared_table: TableCall | None = None
) -> Services:
    """Close `cleanup` after both frontends have stopped."""
    contexts = await open_contexts(router, cleanup, shared_table)
    infill = await asyncio.to_thread(Infill, router)
    if tracer := await asyncio.to_thread(open_tracer):
        cleanup.push_async_callback(asyncio.to_thread, tracer.close)
    return Services(contexts, infill, AccessLog(router.metrics.registry, tracer))
