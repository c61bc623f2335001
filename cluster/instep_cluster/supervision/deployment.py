"""One model's part of `instep serve`."""

import asyncio
import itertools
import logging
from collections.abc import Sequence

from instep_cluster.actors.membership import Membership
from instep_cluster.actors.weights_order import OrderBoard
from instep_cluster.config import ClusterConfig
from instep_cluster.process.threads import first_of
from instep_cluster.supervision.backoff import LONGEST_DELAY
from instep_cluster.supervision.fleet import Fleet
from instep_cluster.supervision.new_weights import adopt_last_order, follow_orders
from instep_core.errors import ConfigError, InstepError, InvalidRequestError, UnavailableError

RETRY_SECONDS = LONGEST_DELAY

logger = logging.getLogger(__name__)


class Deployment:
    """A model's workers: a fleet of this process's own, or those that it finds on the cluster."""

    def __init__(self, config: ClusterConfig, home: str, fleet_name: str) -> None:
        self.config = config
        self.name = config.router.model_name
        self.membership = Membership(config.namespace)
        self.fleet: Fleet | None = None
        self.started = asyncio.Event()
        """Set once its first workers have loaded, or at once if it runs none."""
        self.settled = asyncio.Event()
        """Set once it has started, or has failed to."""
        self._home = home
        self._orders = OrderBoard(config.weights_scope)
        self._fleet_name = fleet_name
        self._stopping = False

    def ready_workers(self) -> list[str]:
        return self.fleet.ready() if self.fleet else []

    async def run(self, others: Sequence["Deployment"]) -> None:
        """Raises InstepError if the first workers cannot start, unless other models remain."""
        if self.config.role == "router":
            self.started.set()
            self.settled.set()
            await self.membership.discover()

        async def neighbours(node: str) -> int:
            return sum([await other._workers_on(node) for other in others])

        def fleets() -> list[Fleet]:
            return [other.fleet for other in others if other.fleet]

        for attempt in itertools.count():
            # No worker gets the id of one that has ended.
            name = f"{self._fleet_name}-try{attempt + 1}" if attempt else self._fleet_name
            self.fleet = fleet = Fleet(
                self.config, self._home, self.membership, name, neighbours, fleets
            )
            try:
                await adopt_last_order(fleet, self._orders)
                following = follow_orders(fleet, self._orders, self._home)
                await first_of(fleet.run(), self._note_start(fleet), following)
            except InstepError as failure:
                self.fleet = None
                self.settled.set()
                if not any(other.fleet or not other.settled.is_set() for other in others):
                    raise
                if isinstance(failure, ConfigError):
                    logger.error("The model %r is not served. %s", self.name, failure)
                    break
                logger.error(
                    "The model %r did not start. %s Trying again in %g s.",
                    self.name,
                    failure,
                    RETRY_SECONDS,
                )
            await asyncio.sleep(RETRY_SECONDS)
            if self._stopping:
                break
        await asyncio.Event().wait()

    async def scale(self, workers: int) -> None:
        if self.config.role == "router":
            raise InvalidRequestError(
                "This router runs no workers of its own. Start or stop `instep serve --role "
                "worker` processes; on Kubernetes, change worker.replicas."
            )
        if self.fleet is None:
            raise UnavailableError(
                f"The model {self.name!r} could not start. The server's log says why."
            )
        await self.fleet.scale(workers)

    async def stop(self) -> None:
        self._stopping = True
        if self.fleet:
            await self.fleet.stop()
        if self.config.role == "all":  # No other process follows its orders.
            self._orders.clear()

    async def _workers_on(self, node: str) -> int:
        if self.fleet:
            await first_of(self.fleet.until_placed(), self.settled.wait())
        return self.fleet.workers_on(node) if self.fleet else 0

    async def _note_start(self, fleet: Fleet) -> None:
        await fleet.until_started()
        self.started.set()
        self.settled.set()
        await asyncio.Event().wait()
