"""`instep node`."""

from typing import Annotated, Any

import typer

from instep._cli.flags import with_settings
from instep._cli.server.ports import check_ports
from instep._cli.server.process import server_process
from instep_cluster.config import LOOPBACK, RAY_PORT, NodeConfig, ProcessConfig
from instep_cluster.node.addresses import RedisUrl
from instep_core.settings import build_config


@with_settings
def node(
    head: Annotated[bool, typer.Option("--head", help="Start a cluster.")] = False, **given: Any
) -> None:
    """Start a Ray head, or lend this machine to one, for `instep serve --ray-address`.

    Every node needs the same RAY_AUTH_TOKEN.
    """
    process, ray_redis = build_config(ProcessConfig, given), given.get("ray_redis")
    if head == bool(process.ray_address):
        raise typer.BadParameter(
            "give exactly one of the two.", param_hint="--head or --ray-address"
        )
    if not head and ("port" in given or ray_redis):
        raise typer.BadParameter(
            "it needs --head.", param_hint="--ray-redis" if ray_redis else "--port"
        )
    if ray_redis:
        RedisUrl.parse(ray_redis)
    with server_process(process, "node") as health:
        from instep_cluster.serve import keep_node
        from instep_workers.hardware.devices import gpu_count
        from instep_workers.hardware.host import usable_cores

        port = given.get("port", RAY_PORT)
        if head:
            check_ports(process.node_ip or LOOPBACK, [("--port", port)], "--node-ip")
        cpus = given.get("cpus", 0 if head else usable_cores())
        config = build_config(
            NodeConfig,
            given,
            head=process.ray_address,
            ip=process.node_ip,
            group=process.node_group,
            port=port,
            cpus=cpus,
            gpus=given["gpus"] if "gpus" in given else gpu_count() if cpus else 0,
            join_timeout=process.join_timeout,
        )
        what = "the head" if head else "a node of the cluster"
        keep_node(config, lambda address: print(f"Ready: {what} at {address}", flush=True), health)
