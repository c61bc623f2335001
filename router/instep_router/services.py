"""What is served on top of the router's own calls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

from fastapi import APIRouter

from instep_proto.v1.contexts_pb2_grpc import add_ContextServiceServicer_to_server
from instep_proto.v1.infill_pb2_grpc import add_InfillServiceServicer_to_server
from instep_router.contexts.service import open_contexts
from instep_router.contexts.table_backend import TableCall
from instep_router.frontends.grpc.contexts import ContextService
from instep_router.frontends.grpc.infill import InfillService
from instep_router.frontends.grpc.server import GrpcServices
from instep_router.frontends.http.contexts import context_routes
from instep_router.frontends.http.infill import infill_routes
from instep_router.infill.service import Infill
from instep_router.observability.access_log import AccessLog
from instep_router.observability.traces import open_tracer
from instep_router.router import Router
from instep_router.types.request import Request


@dataclass(frozen=True, slots=True, kw_only=True)
class Services:
    journal: AccessLog
    routes: Sequence[APIRouter] = ()
    services: GrpcServices = field(default_factory=dict)
    with_suffix: Callable[[Request, str], Awaitable[Request]] | None = None
    """Turns a completion and the text that follows it into a request to fill the gap."""


async def mount(
    router: Router, cleanup: AsyncExitStack, shared_table: TableCall | None = None
) -> Services:
    """`cleanup` is closed after both fronts have stopped."""
    contexts = await open_contexts(router, cleanup, shared_table)
    infill = await asyncio.to_thread(Infill, router)
    if tracer := await asyncio.to_thread(open_tracer):
        cleanup.push_async_callback(asyncio.to_thread, tracer.close)
    return Services(
        journal=AccessLog(router.metrics.registry, tracer),
        routes=(context_routes(router, contexts), infill_routes(router, infill)),
        services={
            "instep.v1.ContextService": partial(
                add_ContextServiceServicer_to_server, ContextService(router, contexts)
            ),
            "instep.v1.InfillService": partial(
                add_InfillServiceServicer_to_server, InfillService(router, infill)
            ),
        },
        with_suffix=infill.with_suffix,
    )
