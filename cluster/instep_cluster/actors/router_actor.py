"""The router as a Ray actor. It imports the frontends only as it starts."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray.actor import ActorHandle

from instep_cluster.actors.membership import Fault
from instep_cluster.actors.model_control import ModelControl
from instep_cluster.actors.release_link import exchange_cards, first_card
from instep_cluster.config import ClusterConfig
from instep_cluster.process.gc_freeze import importing, settle
from instep_core.errors import ConfigError, InstepError, OverloadedError
from instep_core.runtime.logs import LogFormat, set_up_logging

if TYPE_CHECKING:
    from instep_router.access.keyring import Keys
    from instep_router.server import RouterServer

MAX_SCALE_REQUESTS = 16


@dataclass(frozen=True, slots=True)
class RouterHeartbeat:
    """A router's answer to the supervisor's health check."""

    serving: bool
    ready_workers: Mapping[str, frozenset[str]]
    """Of each model that it has a router for."""


class RouterActor:
    """A Ray actor that hosts a `RouterServer`, and passes orders to scale to the supervisor.

    Every method is a coroutine, so that all run on the loop that serves the requests.
    """

    _server: "RouterServer"

    def __init__(self, name: str, log_format: LogFormat) -> None:
        set_up_logging(log_format, name)
        self._controls: dict[str, ModelControl] = {}
        self._scale_numbers = itertools.count()
        self._scale_requests: asyncio.Queue[tuple[int, str, int]] = asyncio.Queue()
        self._scale_results: dict[int, asyncio.Future[InstepError | None]] = {}

    async def start(self, models: Sequence[ClusterConfig]) -> tuple[int, int]:
        """Returns the HTTP and gRPC ports."""
        with importing():
            from instep_cluster.actors.context_link import table_links
            from instep_router.server import RouterServer

        config, *others = (model.router for model in models)
        failed = [model.router.model_name for model in models if model.failed]
        tables = table_links(config, lambda: self._server.catalog.generating)
        self._server = RouterServer(config, *tables, others=others, failed=failed)
        addresses = await self._server.start()
        settle()
        catalog, configs = self._server.catalog, {m.router.model_name: m for m in models}
        for router in catalog.routers:
            name = router.config.model_name
            self._controls[name] = ModelControl(router, configs[name], self._scale)
        if release := models[0].release:
            catalog.release.join()
            card, controls = first_card(models, addresses), self._controls.values()
            self._exchange = asyncio.create_task(exchange_cards(release, card, catalog, controls))
        return addresses.http_port, addresses.grpc_port

    async def sync(
        self,
        model: str,
        workers: Mapping[str, ActorHandle[Any]],
        exits: Mapping[str, Fault | None],
        counts: bool,
    ) -> None:
        """Takes a model's whole membership, so that a new router needs nothing else."""
        if control := self._controls.get(model):
            control.sync(workers, exits, counts)

    async def set_keys(self, keys: "Keys") -> None:
        self._server.catalog.config.access.keyring.replace(keys)

    async def refused_adapters(self) -> dict[str, ConfigError]:
        """Has ready workers check `--lora`, and gives up each model that has one refused."""
        refusals = {}
        for name, control in list(self._controls.items()):
            try:
                await control.router.adapters.flags.require()
            except ConfigError as refusal:
                refusals[name] = refusal
                if len(self._controls) > 1:  # Otherwise the server ends.
                    await self._controls.pop(name).stop()
                    await self._server.catalog.give_up(control.router)
        return refusals

    async def heartbeat(self, wait: float) -> RouterHeartbeat:
        await asyncio.sleep(wait)
        ready = {name: control.ready_workers() for name, control in self._controls.items()}
        catalog = self._server.catalog
        return RouterHeartbeat(catalog.release.in_service(catalog.serving), ready)

    async def stop(self, drain_timeout: float) -> None:
        await self._server.drain(drain_timeout)
        await asyncio.gather(*(each.stop() for each in self._controls.values()))
        await self._server.stop()

    async def _scale(self, model: str, workers: int) -> None:
        if len(self._scale_results) >= MAX_SCALE_REQUESTS:
            raise OverloadedError(
                f"{MAX_SCALE_REQUESTS} orders to scale are open, which is the limit."
            )
        number = next(self._scale_numbers)
        answer = self._scale_results[number] = asyncio.get_running_loop().create_future()
        self._scale_requests.put_nowait((number, model, workers))
        if refusal := await asyncio.shield(answer):
            raise refusal

    async def next_scale_request(self) -> tuple[int, str, int]:
        """A long poll by the supervisor, which is no actor and so cannot be called."""
        return await self._scale_requests.get()

    async def finish_scale_request(self, number: int, refusal: InstepError | None) -> None:
        self._scale_results.pop(number).set_result(refusal)
