"""A router and one worker in this process. Importing this imports torch."""

import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Any

from google.protobuf.message import Message

from instep._api.loop import Loop
from instep._api.transport import method_of
from instep._local.link import LocalLink
from instep._local.worker import LocalWorker, start_worker
from instep_core.checkpoint.draft_files import resolve_draft
from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_router.access.request_context import Caller, RequestContext, serving
from instep_router.adapters.names import declared_sources
from instep_router.catalog import Catalog
from instep_router.config import RouterConfig
from instep_router.contexts.service import open_contexts
from instep_router.frontends.grpc.contexts import ContextService
from instep_router.frontends.grpc.embedding import EmbeddingService
from instep_router.frontends.grpc.infill import InfillService
from instep_router.frontends.grpc.services import ClusterService, InferenceService
from instep_router.infill.service import Infill
from instep_router.router import Router
from instep_router.services import open_registry
from instep_workers.models.registry import check_supported
from instep_workers.planning.preflight import check_before_download


def start_router(loop: Loop, engine: EngineConfig, config: RouterConfig) -> Router:
    """Loads on the caller's thread, so that Ctrl-C stops it. The router ends with `loop`."""
    declared_sources(config)  # A mistyped value should not wait for a download.
    check_before_download(engine, engine.ranks)
    files = resolve_model(engine.model, engine.revision, check_supported, engine.mmproj)
    draft = engine.draft
    if engine.named_draft:
        draft = resolve_draft(engine.named_draft, check=check_supported, target=files).location
    engine = replace(engine, model=files.location, revision=None, mmproj=files.mmproj, draft=draft)
    # No other worker will come if this one fails, so nothing should wait for one, and
    # neither side should give the other up for being slow.
    router = Router(replace(config, replacement_timeout=0, stall_timeout=math.inf), files)
    return loop.enter(_attached(router, engine, start_worker(engine)))


@contextlib.asynccontextmanager
async def _attached(router: Router, engine: EngineConfig, link: LocalLink) -> AsyncIterator[Router]:
    worker = LocalWorker(router, engine, link)
    del link  # Its weights must go when others replace them.
    try:
        yield router
    finally:
        await worker.close()


class LocalTransport:
    """Calls the gRPC services as plain objects, so it answers exactly as a server does."""

    def __init__(self) -> None:
        self._services: dict[str, object] = {}

    @contextlib.asynccontextmanager
    async def connected(self, router: Router) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as cleanup:
            await open_registry(router, cleanup)
            catalog = Catalog(router)
            self._services = {
                "InferenceService": InferenceService(catalog),
                "ClusterService": ClusterService(catalog),
                "ContextService": ContextService(await open_contexts(catalog, cleanup)),
                "EmbeddingService": EmbeddingService(catalog),
                "InfillService": InfillService(catalog, {router: Infill(router)}),
            }
            # A closed LLM may stay referenced for long, and must not keep its weights.
            cleanup.callback(self._services.clear)
            yield

    async def call(self, request: Message) -> Any:
        # The program that loaded the model is its administrator.
        with serving(RequestContext(request_id="", caller=Caller(admin=True))):
            return await self._handle(request)

    async def stream(self, request: Message) -> AsyncGenerator[Any, None]:
        async with contextlib.aclosing(self._handle(request)) as responses:
            async for response in responses:
                yield response

    def _handle(self, request: Message) -> Any:
        method = method_of(request)
        return getattr(self._services[method.containing_service.name], method.name)(request, None)
