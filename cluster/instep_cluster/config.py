"""The settings of a cluster, and of each Ray node in it."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

from instep_core.config import MAX_RANKS, EngineConfig
from instep_core.errors import InvalidRequestError
from instep_core.protocol import PROTOCOL_ID
from instep_core.runtime.logs import LogFormat
from instep_core.settings import (
    CLUSTER,
    MAX_PORT,
    NODE,
    PROCESS,
    Fraction,
    Integer,
    IpAddress,
    OneOf,
    Seconds,
    Text,
    setting,
)
from instep_router.config import RouterConfig

Role = Literal["all", "router", "worker", "prefill"]
Track = Literal["stable", "canary"]

MAX_MODELS = 64
MAX_WORKERS = 256
MAX_ROUTERS = 32
RAY_PORT = 6379
GROUP_PREFIX = "instep-group-"
LOOPBACK = "127.0.0.1"
NEVER_MS = 2**31 - 1
"""The longest timeout that gRPC takes: 24 days."""


def group_resource(name: str) -> str:
    """The Ray resource of which each node in a `--node-group` has one for each rank."""
    return GROUP_PREFIX + hashlib.sha256(name.encode()).hexdigest()[:16]


class NoRoomError(InvalidRequestError):
    """The cluster lacks what a worker needs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeConfig:
    head: str | None = None
    """The `host:port` to join. None makes this node a head."""
    ip: str | None = None
    """None takes the address that leads to the head, or loopback for a head."""
    port: int = setting(
        NODE,
        Integer(0, MAX_PORT, "PORT"),
        0,
        "A head's port.",
        unset=str(RAY_PORT),
        has_variable=False,  # Kubernetes sets INSTEP_PORT by itself.
    )
    redis: str | None = setting(
        NODE,
        Text("URL", empty_means_unset=True),
        None,
        "A Redis in which a head keeps its state across restarts.",
        name="ray_redis",
        repr=False,
    )
    cpus: int = setting(
        NODE, Integer(0), 0, "Ranks that may run here.", unset="the cores; 0 on a head"
    )
    gpus: int = setting(
        NODE, Integer(0), 0, "GPUs for those ranks.", unset="all, if any rank may run"
    )
    home: str | None = None
    """A resource that only this node has, and only its owner asks for."""
    group: str | None = None
    """The `--node-group` to which this node lends its ranks."""
    join_timeout: float = 30.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessConfig:
    """The settings that `instep serve` and `instep node` share."""

    ray_address: str | None = setting(
        PROCESS,
        Text("HOST:PORT"),
        None,
        "The head of a Ray cluster to join.",
        unset="a Ray of its own",
    )
    node_ip: str | None = setting(
        PROCESS,
        IpAddress(),
        None,
        "Where other machines reach this one.",
        unset="the one that leads to the head",
    )
    join_timeout: float = setting(
        PROCESS, Seconds(0), 30.0, "How long to wait for the head, or a head's Redis, to answer."
    )
    node_group: str | None = setting(
        PROCESS,
        Text("NAME"),
        None,
        "Workers run on the `instep node` machines "
        "[that have this name](cluster.md#a-worker-on-its-own-machines).",
        needs="ray_address",
    )
    probe_port: int | None = setting(
        PROCESS,
        Integer(1, MAX_PORT, "PORT"),
        None,
        "Answers [`/livez` and `/readyz`](cluster.md#probes) on `--node-ip`, or on loopback.",
    )
    log_format: LogFormat = setting(
        PROCESS, OneOf(LogFormat), "text", "The format of the [log](security.md#logs)."
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterConfig(ProcessConfig):
    """Everything that one `instep serve` runs: its first model, and `others`."""

    router: RouterConfig
    engine: EngineConfig
    workers: int = setting(
        CLUSTER,
        Integer(1, MAX_WORKERS),
        1,
        "Copies of the model, each in its own process. There may be more than cores.",
        in_chart=False,
    )
    min_workers: int | None = setting(
        CLUSTER,
        Integer(1, MAX_WORKERS),
        None,
        "The fewest workers when scaling with load.",
        unset="`--workers`",
        needs="max_workers",
    )
    max_workers: int | None = setting(
        CLUSTER,
        Integer(1, MAX_WORKERS),
        None,
        "[Scales with load](cluster.md#scaling-with-load), up to this many workers.",
    )
    prefill_workers: int = setting(
        CLUSTER,
        Integer(0, MAX_WORKERS),
        0,
        "More copies of the model, which only [read long prompts](kv-cache.md#prefill-workers) "
        "and hand the pages on.",
        in_chart=False,
    )
    prefill_tensor_parallel: int | None = setting(
        CLUSTER,
        Integer(1, MAX_RANKS),
        None,
        "Ranks that shard each layer of a prefill worker.",
        unset="`--tensor-parallel`",
        needs="prefill_workers",
        in_chart=False,
    )
    prefill_pipeline_parallel: int | None = setting(
        CLUSTER,
        Integer(1, MAX_RANKS),
        None,
        "Stages that split the layers of a prefill worker.",
        unset="`--pipeline-parallel`",
        needs="prefill_workers",
        in_chart=False,
    )
    routers: int = setting(
        CLUSTER,
        Integer(1, MAX_ROUTERS),
        1,
        "The second listens on the ports after `--http-port` and `--grpc-port`, and so on.",
        in_chart=False,
    )
    role: Role = setting(
        CLUSTER,
        OneOf(Role),
        "all",
        "`router`, `worker` or `prefill` runs "
        "[only that part](cluster.md#routers-and-workers-as-separate-processes).",
    )
    drain_timeout: float = setting(
        CLUSTER,
        Seconds(0),
        30.0,
        "How long running requests get to finish when a router or a worker stops.",
    )
    placement_timeout: float = setting(
        CLUSTER, Seconds(1), 30.0, "How long a worker waits for room in the Ray cluster."
    )
    load_timeout: float = setting(
        CLUSTER,
        Seconds(1),
        600.0,
        "A worker whose load moves no data for this long is replaced. A load may take longer.",
    )
    release: str | None = setting(
        CLUSTER,
        Text("NAME"),
        None,
        "Routers with this name [share their traffic](upgrade.md#how-traffic-moves) by ready "
        "workers, whatever their model and version.",
        needs="ray_address",
        in_chart=False,
    )
    track: Track = setting(
        CLUSTER,
        OneOf(Track),
        "stable",
        "Routers and workers of a [canary](upgrade.md#a-canary) keep apart from the stable ones.",
        needs="ray_address",
        in_chart=False,
    )
    canary_share: float = setting(
        CLUSTER,
        Fraction(),
        0.1,
        "The share of its release's requests that a canary's router takes.",
        needs="release",
        in_chart=False,
    )
    namespace: str = "instep"
    """The Ray namespace of this model's workers. Routers are in that of the first model."""
    others: tuple["ClusterConfig", ...] = ()
    """The further models. They repeat the settings of the whole server."""
    failed: bool = False
    """Whether this model is known not to start. It gets no workers, and requests get 503."""
    local_gpus: int = 0
    prefill_only: bool = False
    """Whether `workers` and `engine` describe prefill workers."""

    @property
    def models(self) -> tuple["ClusterConfig", ...]:
        """Each by itself, in order."""
        return (replace(self, others=()), *self.others)

    @property
    def most_ranks(self) -> int:
        """Of this model, at its most workers and with its prefill workers."""
        prefill = self.prefill_workers and self.prefill_workers * self.prefill_pool.engine.ranks
        return self.worker_limit * self.engine.ranks + prefill

    @property
    def weights_scope(self) -> str:
        """Equal for the processes that follow one order for new weights, whatever their version."""
        model = self.namespace.replace(PROTOCOL_ID, "")
        return f"{model}/{self.router.launch}" if self.role == "all" else model

    @property
    def runs_routers(self) -> bool:
        return self.role in ("all", "router")

    @property
    def prefill_pool(self) -> "ClusterConfig":
        """The same settings, as they hold for the workers of `--prefill-workers`."""
        engine = replace(
            self.engine,
            tensor_parallel=self.prefill_tensor_parallel or self.engine.tensor_parallel,
            pipeline_parallel=self.prefill_pipeline_parallel or self.engine.pipeline_parallel,
        )
        return replace(self, engine=engine, prefill_only=True)

    @property
    def autoscale(self) -> tuple[int, int] | None:
        """The fewest and the most workers, if their number follows the load."""
        return (self.min_workers or self.workers, self.max_workers) if self.max_workers else None

    @property
    def workers_are_local(self) -> bool:
        """Whether workers run on this machine, or wherever the cluster has room."""
        return self.ray_address is None or not (self.runs_routers or self.node_group)

    @property
    def worker_limit(self) -> int:
        return self.max_workers or self.workers

    def check_gpus(self, workers: int) -> None:
        """Refuses local workers that need more GPUs than this machine has: waiting cannot help."""
        pools = [(workers, self.engine.ranks)]
        if self.prefill_workers:
            pools.append((self.prefill_workers, self.prefill_pool.engine.ranks))
        needed = sum(count * ranks for count, ranks in pools)
        if self.workers_are_local and self.engine.device == "cuda" and needed > self.local_gpus:
            sizes = " + ".join(f"{count} x {ranks}" for count, ranks in pools)
            raise NoRoomError(
                f"The workers need {needed} GPUs ({sizes} ranks), and this "
                f"machine has {self.local_gpus}. Ask for fewer workers or ranks."
            )
