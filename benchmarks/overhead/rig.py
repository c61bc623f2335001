"""A router and one worker with a model that only waits, as Ray actors."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep_cluster.config import ClusterConfig, NodeConfig
from instep_cluster.node.ray_node import RayNode
from instep_core.config import EngineConfig
from instep_router.config import RouterConfig


@dataclass(frozen=True, slots=True)
class Rig:
    router: Any
    worker: Any
    http_port: int
    grpc_port: int


def private_node() -> RayNode:
    # The actors import this package too.
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    return RayNode(NodeConfig(), private=True)


async def start_rig(node: RayNode, config: RouterConfig, engine: EngineConfig) -> Rig:
    await node.started()
    await node.connect("benchmark")
    # Ray reads its settings as it is imported, and the node has only now set them.
    import ray

    from benchmarks.overhead.actors import FreeWorker, MeteredRouter

    worker: Any = ray.remote(FreeWorker).options(num_cpus=0)
    router: Any = ray.remote(MeteredRouter).options(num_cpus=0)
    worker, router = worker.remote("worker", "text", 30, 30), router.remote("router", "text")
    ports, _ = await asyncio.gather(
        router.start.remote([ClusterConfig(router=config, engine=engine)]),
        worker.load.remote(engine),
    )
    await router.sync.remote(config.model_name, {"worker": worker}, {}, True)
    deadline = time.monotonic() + 60
    while not (await router.heartbeat.remote(0.1)).serving:
        if time.monotonic() > deadline:
            raise RuntimeError("The router did not reach the worker within a minute.")
    return Rig(router, worker, *ports)
