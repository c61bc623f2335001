"""One place in a fleet, which a succession of workers fills."""

import asyncio
from dataclasses import dataclass, field

from instep_cluster.actors.weights_order import Weights
from instep_cluster.actors.worker_actor import Drain
from instep_cluster.config import ClusterConfig, NoRoomError
from instep_cluster.supervision.replica import Replica
from instep_core.errors import InstepError
from instep_core.messages import Load


@dataclass(eq=False, kw_only=True)
class Slot:
    """One unit of the worker count. It replaces its replica after each death, until `leaving`."""

    config: ClusterConfig
    """The fleet's, or that of its prefill pool."""
    weights: Weights
    cache_tokens: int | None = None
    """Set where memory was left only for a smaller cache than the first workers have."""
    optional: bool = False
    """Whether it is given up if its first worker finds no room."""
    on_trial: bool = False
    """Whether it is given up if its worker fails. That ends once one has loaded."""
    after: "Slot | None" = None
    """The slot whose room it waits for."""
    has_successor: bool = False
    drain: Drain = field(default_factory=Drain)
    """How its worker drains, once `leaving` is set."""
    task: asyncio.Task[None] = field(init=False)
    replica: Replica | None = None
    refusal: NoRoomError | None = None
    failure: InstepError | None = None
    """What ended its trial."""
    tried: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once its first worker has room, or it has ended."""
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once a worker has loaded, or it has ended."""
    leaving: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def loaded(self) -> bool:
        return bool(self.replica and self.replica.info)

    @property
    def load(self) -> Load | None:
        return self.replica.load if self.replica else None

    def leave(self, drain: Drain) -> None:
        if not self.leaving.is_set():
            self.drain = drain
            self.leaving.set()

    def like(self, weights: Weights | None = None) -> "Slot":
        """A slot to take this one's place."""
        weights = weights or self.weights
        return Slot(config=self.config, weights=weights, cache_tokens=self.cache_tokens)
