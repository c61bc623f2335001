"""The models behind one pair of ports. Frontends find a request's router here."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from instep_core.errors import ModelNotFoundError, UnavailableError, quote
from instep_router.access.request_context import current_request
from instep_router.config import RouterConfig
from instep_router.observability.model_label import ModelLabel
from instep_router.release.release import Release
from instep_router.router import Router
from instep_router.types.events import ServedModel, WorkerStatus

_NAMES_IN_AN_ERROR = 16


@dataclass(frozen=True, slots=True)
class FailedModel:
    """A model that has no router, because it could not start."""

    config: RouterConfig


@dataclass(frozen=True, slots=True)
class ModelStatus:
    name: str
    serving: bool
    workers: list[WorkerStatus]


class Catalog:
    """Each model's `Router`, by the names that requests call it. The first model is the default."""

    def __init__(self, *models: Router | FailedModel) -> None:
        self.config = models[0].config
        """Read only the server's own settings here: ports, keys, stores and limits on bodies."""
        self._list(models)
        self.registry = CollectorRegistry()
        """What `/metrics` shows: the server's own metrics, and each router's with its model."""
        self.registry.register(
            ModelLabel(lambda: {r.config.model_name: r.metrics.registry for r in self.routers})
        )
        self.release = Release(self.registry)

    async def give_up(self, router: Router) -> None:
        """For a model that fails before the frontends have started."""
        self._list([FailedModel(m.config) if m is router else m for m in self._models])
        await router.close()

    async def find(self, name: str) -> Router:
        """The router that answers to `name`. An empty name means the first model."""
        model = self._by_name.get(name or self.config.model_name) or await self.base_of(name)
        if model is None:
            raise self._not_found(name)
        current_request().model = model.config.model_name
        if isinstance(model, FailedModel):
            raise UnavailableError(
                f"The model {model.config.model_name!r} could not start. The server's log says why."
            )
        return model

    async def base_of(self, adapter: str) -> Router | None:
        """The router that has an adapter of this name, which another may have just loaded."""
        for router in sorted(self.routers, key=lambda each: adapter not in each.adapters):
            if await router.adapters.find(adapter):
                return router
        return None

    async def models(self) -> list[ServedModel]:
        """Everything that a request may name as its `model`."""
        await asyncio.gather(*(router.adapters.refresh() for router in self.routers))
        return [model for router in self.routers for model in router.models()]

    async def statuses(self, name: str = "") -> list[ModelStatus]:
        """Of the model that answers to `name`, or of all."""
        return [
            ModelStatus(model.config.model_name, model.serving, model.cluster())
            if isinstance(model, Router)
            else ModelStatus(model.config.model_name, False, [])
            for model in ([await self.find(name)] if name else self._models)
        ]

    @property
    def all_names(self) -> list[str]:
        """With the models' further names, and without adapters."""
        return list(self._by_name)

    @property
    def names(self) -> list[str]:
        """Each model's first name, in order, whether or not it has a router."""
        return [model.config.model_name for model in self._models]

    @property
    def generating(self) -> list[str]:
        """Those of `names` that are not known to embed or rerank."""
        pooling = {router.config.model_name for router in self.routers if router.pooling}
        return [name for name in self.names if name not in pooling]

    @property
    def serving(self) -> bool:
        """Whether any model is: one that is down must not take the others out of a balancer."""
        return any(router.serving for router in self.routers)

    def require_serving(self) -> None:
        if not self.serving:
            self.routers[0].require_serving()

    @property
    def in_service(self) -> bool:
        """What health checks say. In a release, it also depends on the other routers."""
        return self.release.in_service(self.serving)

    async def watch_health(self) -> AsyncGenerator[bool, None]:
        """Yields `in_service` now, and again whenever it changes."""
        last = None
        while True:
            while (now := self.in_service) == last:
                waits = [asyncio.create_task(_flip(r, r.serving)) for r in self.routers]
                waits.append(asyncio.create_task(self.release.until_flipped(self.serving, now)))
                try:
                    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for wait in waits:
                        wait.cancel()
            last = now
            yield last

    def _list(self, models: Sequence[Router | FailedModel]) -> None:
        self.routers = tuple(model for model in models if isinstance(model, Router))
        self._models = models
        self._by_name = {name: model for model in models for name in model.config.model_names}

    def _not_found(self, name: str) -> ModelNotFoundError:
        adapters = (each.name for router in self.routers for each in router.adapters.roster.all())
        served = " or ".join(map(repr, [*self._by_name, *adapters][:_NAMES_IN_AN_ERROR]))
        return ModelNotFoundError(
            f"The model {quote(name)} is not served here. Ask for {served}, "
            "or leave the model empty.",
            "model",
        )


async def _flip(router: Router, was: bool) -> None:
    async for serving in router.watch_health():
        if serving != was:
            return
