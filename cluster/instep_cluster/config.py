"""What a cluster is made of."""

from dataclasses import dataclass, field
from typing import Literal

from instep_core.config import EngineConfig
from instep_core.errors import InvalidRequestError
from instep_core.runtime.logs import LogFormat
from instep_router.config import RouterConfig

Role = Literal["all", "router", "worker"]

MAX_WORKERS = 256
MAX_ROUTERS = 32
LOOPBACK = "127.0.0.1"
NEVER_MS = 2**31 - 1
"""The longest timeout that gRPC takes: 24 days."""


class NoRoomError(InvalidRequestError):
    """The cluster lacks what a worker needs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeConfig:
    """One Ray node."""

    head: str | None = None
    """The `host:port` to join. None makes this node a head."""
    ip: str | None = None
    """None takes the address that leads to the head, or loopback for a head."""
    port: int = 0
    """A head's."""
    redis: str | None = field(default=None, repr=False)
    """A URL, which may hold a password, at which a head keeps its state."""
    cpus: int = 0
    gpus: int = 0
    home: str | None = None
    """A resource that only this node has, and only its owner asks for."""
    join_timeout: float = 30.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterConfig:
    """What one `instep serve` runs."""

    router: RouterConfig
    engine: EngineConfig
    role: Role = "all"
    routers: int = 1
    workers: int = 1
    autoscale: tuple[int, int] | None = None
    """The fewest and the most workers."""
    ray_address: str | None = None
    """None starts a private Ray."""
    namespace: str = "instep"
    """Routers serve the workers of their own Ray namespace."""
    node_ip: str | None = None
    local_gpus: int = 0
    join_timeout: float = 30.0
    placement_timeout: float = 30.0
    drain_timeout: float = 30.0
    """How many seconds running requests get to finish when a router or a worker stops."""
    log_format: LogFormat = "text"

    @property
    def workers_at_home(self) -> bool:
        """Whether workers run on this machine, or wherever the cluster has room."""
        return self.role == "worker" or self.ray_address is None

    @property
    def most_workers(self) -> int:
        return self.autoscale[1] if self.autoscale else self.workers

    def check_gpus(self, workers: int) -> None:
        """Unlike a cluster, this machine will not gain any while we wait."""
        needed = workers * self.engine.ranks
        if self.workers_at_home and self.engine.device == "cuda" and needed > self.local_gpus:
            raise NoRoomError(
                f"The workers need {needed} GPUs ({workers} x {self.engine.ranks} ranks), and this "
                f"machine has {self.local_gpus}. Ask for fewer workers or ranks."
            )
