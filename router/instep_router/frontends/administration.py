"""The calls that change a cluster, the same for every frontend."""

import asyncio
import logging

from instep_core.errors import InvalidRequestError
from instep_router.access.gate import require_admin
from instep_router.adapters.names import check_name
from instep_router.catalog import Catalog
from instep_router.dispatch.control import Control
from instep_router.new_weights import check_weights
from instep_router.router import Router
from instep_router.types.events import ServedModel

logger = logging.getLogger(__name__)


class Administration:
    """Drains and scales workers, resets caches, and loads weights and adapters, for one caller.

    Making one refuses a caller who may not administer, so make one for each request.
    """

    def __init__(self, catalog: Catalog) -> None:
        require_admin(catalog.config.access)
        self._catalog = catalog

    async def reset_cache(self, model: str = "") -> int:
        """Without a `model`, of every model that has workers."""
        if model:
            return await (await self._catalog.find(model)).reset_cache()
        self._catalog.require_serving()
        resets = (router.reset_cache() for router in self._catalog.routers if router.serving)
        return sum(await asyncio.gather(*resets))

    async def load_adapter(
        self, name: str, source: str, *, in_place: bool = False, model: str = ""
    ) -> ServedModel:
        """`model` is the base. It may be left out for a loaded name, or if only one generates."""
        check_name(name, self._catalog.all_names)
        owner = await self._catalog.base_of(name)
        if not (model or owner) and (bases := self._catalog.generating):
            if len(bases) > 1:
                choices = " or ".join(map(repr, bases))
                raise InvalidRequestError(
                    f"model is missing; expected the adapter's base: {choices}.", "model"
                )
            [model] = bases
        router = owner if owner and not model else await self._catalog.find(model)
        if owner and owner is not router:
            raise InvalidRequestError(
                f"{name!r} is an adapter of {owner.config.model_name!r}. Choose another name.",
                "lora_name",
            )
        router.require_serving()
        return router.describe(name, await router.adapters.load(name, source, in_place=in_place))

    async def load_weights(self, source: str, *, model: str = "", adapter: str = "") -> ServedModel:
        """Returns once every new request gets them: the model's, or else the adapter's."""
        if adapter:
            return await self.load_adapter(adapter, source, in_place=True, model=model)
        if not model and len(names := self._catalog.names) > 1:
            raise InvalidRequestError(
                f"model is missing; expected the one to change: {' or '.join(map(repr, names))}.",
                "model",
            )
        router = await self._catalog.find(model)
        if model and model not in router.config.model_names:
            raise InvalidRequestError(f"{model!r} is an adapter. Give it as adapter.", "model")
        control = _control(router)
        location = await asyncio.to_thread(check_weights, source, router)
        logger.info("Asked to load new weights", extra={"model": router.config.model_name})
        await control.load_weights(location)
        return router.model(model)

    async def unload_adapter(self, name: str) -> None:
        router = await self._catalog.base_of(name) or self._catalog.routers[0]
        await router.adapters.unload(name)

    async def drain(self, worker_id: str) -> None:
        if not worker_id:
            raise InvalidRequestError(
                "worker is empty; expected a worker's id, as `instep status` shows it.", "worker"
            )
        routers = self._catalog.routers
        owners = (r for r in routers if any(w.id == worker_id for w in r.pool.statuses()))
        await _control(next(owners, routers[0])).drain(worker_id)
        logger.info("Asked to drain a worker", extra={"worker": worker_id})

    async def scale(self, workers: int, model: str = "") -> None:
        if not 1 <= workers < 2**31:
            raise InvalidRequestError(
                "workers is missing or out of range; expected a count of at least 1.", "workers"
            )
        if not model and len(names := self._catalog.names) > 1:
            raise InvalidRequestError(
                f"model is missing; expected the one to scale: {' or '.join(map(repr, names))}.",
                "model",
            )
        router = await self._catalog.find(model)
        await _control(router).scale(workers)
        logger.info("Asked to scale", extra={"workers": workers, "model": router.config.model_name})


def _control(router: Router) -> Control:
    if router.control is None:
        raise InvalidRequestError(
            "These workers cannot be changed from here, since `instep serve` does not run them."
        )
    return router.control
