"""A router with its HTTP and gRPC frontends, as the cluster runs it."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from instep_core.checkpoint.model_files import resolve_model
from instep_router.config import RouterConfig
from instep_router.contexts.table_backend import TableCall
from instep_router.frontends.grpc.server import GrpcFrontend
from instep_router.frontends.http.app import create_app
from instep_router.frontends.http.server import HttpFrontend, listen
from instep_router.router import Router
from instep_router.services import open_services


@dataclass(frozen=True, slots=True)
class Addresses:
    http_port: int
    grpc_port: int


class RouterServer:
    """A `Router` and the two servers in front of it. Workers attach to `router.pool`.

    All calls belong on one event loop, `start` first. Signals are left to the owner.
    """

    router: Router

    def __init__(
        self,
        config: RouterConfig,
        shared_table: TableCall | None = None,
        shared_responses: TableCall | None = None,
    ) -> None:
        """The tables keep all routers' contexts and responses, unless the config names a Redis."""
        self._config = config
        self._shared_tables = (shared_table, shared_responses)
        self._running = AsyncExitStack()

    async def start(self) -> Addresses:
        config = self._config
        async with AsyncExitStack() as started:
            # Bound first, so that a busy port is reported before any download.
            listener = started.enter_context(listen(config.host, config.http_port))
            tls = config.access.tls.load() if config.access.tls else None
            files = await asyncio.to_thread(
                resolve_model, config.model, mmproj=config.mmproj, weights=False
            )
            self.router = await asyncio.to_thread(Router, config, files)
            services = await open_services(self.router, started, *self._shared_tables)
            grpc = GrpcFrontend(
                self.router, services.contexts, services.infill, services.access_log, tls
            )
            app = create_app(self.router, *services)
            http = HttpFrontend(app, listener, config.client_timeout, tls)
            started.push_async_callback(grpc.stop)
            started.push_async_callback(http.stop)
            # Closed first, so that the frontends can still tell open requests why they ended.
            started.push_async_callback(self.router.close)
            grpc_port = await grpc.start()
            addresses = Addresses(await http.start(), grpc_port)
            self._running = started.pop_all()
        return addresses

    async def stop(self) -> None:
        await self._running.aclose()
