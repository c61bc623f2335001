"""The routers of the served models with their HTTP and gRPC frontends, as the cluster runs it."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import InstepError
from instep_core.runtime.timers import awake_timeout
from instep_router.catalog import Catalog, FailedModel
from instep_router.config import RouterConfig
from instep_router.contexts.table_backend import TableCall
from instep_router.frontends.grpc.server import GrpcFrontend
from instep_router.frontends.http.app import create_app
from instep_router.frontends.http.server import HttpFrontend, listen
from instep_router.router import Router
from instep_router.services import SharedRegistries, open_services

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Addresses:
    http_port: int
    grpc_port: int
    certificates: str = ""
    """The chain that both ports show, as PEM, if they have TLS."""


class RouterServer:
    """A `Router` for each model, and the two servers in front. Workers attach to a `router.pool`.

    All calls belong on one event loop, `start` first. Signals are left to the owner.
    """

    catalog: Catalog
    _http: HttpFrontend

    def __init__(
        self,
        config: RouterConfig,
        shared_table: TableCall | None = None,
        shared_responses: TableCall | None = None,
        shared_registries: SharedRegistries | None = None,
        *,
        others: Sequence[RouterConfig] = (),
        failed: Collection[str] = (),
    ) -> None:
        """The tables keep what all routers share, unless the config names a Redis.

        `config` is the first model's and the server's own. `others` are the further models.
        `failed` names those that are known not to start.
        """
        self._models = [config, *others]
        self._failed = failed
        self._config = config
        self._shared_tables = (shared_table, shared_responses, shared_registries)
        self._running = AsyncExitStack()

    @property
    def router(self) -> Router:
        """The first model's."""
        return self.catalog.routers[0]

    async def start(self) -> Addresses:
        config = self._config
        async with AsyncExitStack() as started:
            # Bound first, so that a busy port is reported before any download.
            listener = started.enter_context(listen(config.host, config.http_port))
            tls = config.access.tls.load() if config.access.tls else None
            self.catalog = catalog = await asyncio.to_thread(
                _open_catalog, self._models, self._failed
            )
            services = await open_services(catalog, started, *self._shared_tables)
            grpc = GrpcFrontend(
                catalog, services.contexts, services.infills, services.access_log, tls
            )
            app = create_app(catalog, *services)
            self._http = http = HttpFrontend(app, listener, config.client_timeout, tls)
            started.push_async_callback(grpc.stop)
            started.push_async_callback(http.stop)
            started.push_async_callback(catalog.release.close)
            # Closed first, so that the frontends can still tell open requests why they ended.
            for router in catalog.routers:
                started.push_async_callback(router.close)
            grpc_port = await grpc.start()
            addresses = Addresses(await http.start(), grpc_port, tls.chain.decode() if tls else "")
            self._running = started.pop_all()
        return addresses

    async def drain(self, seconds: float) -> None:
        """Waits up to `seconds` for open requests, and then ends those that are forwarded.

        `stop` ends the router's own.
        """
        release = self.catalog.release
        release.begin_drain()
        with suppress(TimeoutError):
            async with awake_timeout(seconds):
                await asyncio.gather(*(router.drain(seconds) for router in self.catalog.routers))
                await release.until_idle()
                if release.has_peers:
                    # Requests that have just arrived are yet to be forwarded.
                    await self._http.drain()
        # At once, or a connection that was still in its handshake could start a stream to be cut.
        await release.close()

    async def stop(self) -> None:
        await self._running.aclose()


def _open_catalog(configs: Sequence[RouterConfig], failed: Collection[str]) -> Catalog:
    """A model whose files cannot be read leaves the others serving, if there are any."""
    models: list[Router | FailedModel] = []
    last = [config for config in configs if config.model_name not in failed][-1]
    for config in configs:
        if config.model_name in failed:
            models.append(FailedModel(config))
            continue
        try:
            files = resolve_model(config.model, mmproj=config.mmproj, weights=False)
            models.append(Router(config, files))
        except InstepError as error:
            if config is last and not any(isinstance(model, Router) for model in models):
                raise
            logger.error("The model %r is not served. %s", config.model_name, error)
            models.append(FailedModel(config))
    return Catalog(*models)
