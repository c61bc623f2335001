"""The calls that change a cluster, the same for every frontend."""

import logging

from instep_core.errors import InvalidRequestError
from instep_router.access.gate import require_admin
from instep_router.dispatch.control import Control
from instep_router.router import Router

logger = logging.getLogger(__name__)


class Administration:
    """Drains and scales workers and resets their caches, for one caller.

    Making one refuses a caller who may not administer, so make one for each request.
    """

    def __init__(self, router: Router) -> None:
        require_admin(router.config.access)
        self._router = router

    async def reset_cache(self) -> int:
        return await self._router.reset_cache()

    async def drain(self, worker_id: str) -> None:
        if not worker_id:
            raise InvalidRequestError(
                "worker is empty; expected a worker's id, as `instep status` shows it.", "worker"
            )
        await self._control().drain(worker_id)
        logger.info("Asked to drain a worker", extra={"worker": worker_id})

    async def scale(self, workers: int) -> None:
        if not 1 <= workers < 2**31:
            raise InvalidRequestError(
                "workers is missing or out of range; expected a count of at least 1.", "workers"
            )
        await self._control().scale(workers)
        logger.info("Asked to scale", extra={"workers": workers})

    def _control(self) -> Control:
        if self._router.control is None:
            raise InvalidRequestError(
                "These workers cannot be drained or scaled, since `instep serve` does not run them."
            )
        return self._router.control
