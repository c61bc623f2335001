"""What `instep serve` and `instep node` run until a signal ends them."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import NoReturn

from instep_cluster.config import ClusterConfig, NodeConfig
from instep_cluster.node.ranks import until_ranks_end
from instep_cluster.node.ray_node import RayNode
from instep_cluster.process.machine import watch_disks
from instep_cluster.process.signals import stop_signals
from instep_cluster.process.threads import first_of
from instep_cluster.supervision.backoff import Backoff
from instep_cluster.supervision.probes import Health
from instep_core.errors import ConfigError, InstepError

OnReady = Callable[[Sequence[tuple[int, int]], Sequence[str]], None]
"""Gets each router's HTTP and gRPC ports, and the names of the models that are served."""

logger = logging.getLogger(__name__)


def serve(config: ClusterConfig, on_ready: OnReady, health: Health) -> None:
    """The first signal drains and the second stops at once; then this returns.

    It takes over the process's signals and Ray settings for good. Raises InstepError if the
    cluster cannot start or go on.
    """
    # A Ray resource that only this node has. Asking for it pins an actor to this machine.
    home = f"instep-{secrets.token_hex(4)}"
    node = NodeConfig(
        head=config.ray_address,
        ip=config.node_ip,
        gpus=max(model.local_gpus for model in config.models),
        home=home,
        join_timeout=config.join_timeout,
    )

    async def supervise(ray_node: RayNode) -> None:
        with stop_signals() as (stop, force_stop):
            await first_of(stop.wait(), ray_node.started())
            if not stop.is_set():
                await first_of(force_stop.wait(), ray_node.connect(config.namespace))
            if stop.is_set():
                return
            from instep_cluster.supervision.supervisor import Supervisor

            supervisor = Supervisor(config, home, on_ready)
            health.ready = supervisor.ready
            try:
                coroutines = ray_node.lost(), supervisor.run(stop), health.beat(), watch_disks()
                await first_of(*coroutines, force_stop.wait())
            finally:
                health.ready = lambda: False

    with RayNode(node, private=config.ray_address is None) as ray_node:
        asyncio.run(supervise(ray_node))


def keep_node(config: NodeConfig, on_ready: Callable[[str], None], health: Health) -> None:
    """A node that has once joined joins again whenever it is lost. `on_ready` gets the head.

    A head starts again if its state is in a Redis, since Ray ends it whenever that is away.
    """
    joined = False
    can_return = config.head or (config.redis and config.port)

    async def run_once() -> NoReturn:
        nonlocal joined
        with RayNode(config) as node:
            await node.started()
            joined, health.ready = True, lambda: True
            on_ready(node.address)
            try:
                await node.lost()
            finally:
                health.ready = lambda: False

    async def keep_running() -> NoReturn:
        backoff, clock = Backoff(), asyncio.get_running_loop().time
        while True:
            started_at = clock()
            try:
                await run_once()
            except InstepError as error:
                if not (joined and can_return) or isinstance(error, ConfigError):
                    raise
                logger.warning("%s %s again.", error, "Joining" if config.head else "Starting")
            await asyncio.sleep(backoff.after_death(clock() - started_at))

    async def until_free(stop: asyncio.Event) -> None:
        await stop.wait()
        if config.group:
            logger.info("Waiting for this node's worker to drain. Signal again to stop at once.")
            await until_ranks_end()

    async def run_until_stopped() -> None:
        with stop_signals() as (stop, force_stop):
            coroutines = keep_running(), health.beat(), watch_disks()
            await first_of(until_free(stop), force_stop.wait(), *coroutines)

    asyncio.run(run_until_stopped())
