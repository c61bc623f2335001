"""What a cluster is made of."""

from dataclasses import dataclass

from instep_core.config import EngineConfig
from instep_router.config import RouterConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterConfig:
    router: RouterConfig
    engine: EngineConfig
    workers: int
    drain_timeout: float
    """How many seconds running requests get to finish when the cluster stops."""
