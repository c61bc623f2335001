"""The calls that change a cluster, the same for every frontend."""

import asyncio
import logging

from instep_core.errors import InvalidRequestError
from instep_router.access.gate import require_admin
from instep_router.catalog import Catalog
from instep_router.dispatch.control import Control
from instep_router.router import Router

logger = logging.getLogger(__name__)


class Administration:
    """Drains and scales workers and resets their caches, for one caller.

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
            "These workers cannot be drained or scaled, since `instep serve` does not run them."
        )
    return router.control
