"""`instep node`, and the flags that it shares with `instep serve`."""

import contextlib
import logging
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import typer

from instep._cli.flags import (
    ip_address,
    option,
    port_option,
    seconds_option,
    text_option,
    with_flag_groups,
)
from instep._cli.ports import check_ports
from instep_cluster.config import LOOPBACK, NodeConfig
from instep_cluster.node.addresses import RedisUrl, split_address
from instep_cluster.supervision.probes import Health, answer_probes
from instep_core.runtime.json_output import printing_json
from instep_core.runtime.logs import LogFormat, set_up_logging

RAY_PORT = 6379

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeFlags:
    """This process"""

    ray_address: Annotated[
        str | None, text_option("ray-address", "The Ray head to join.", "HOST:PORT")
    ] = None
    node_ip: Annotated[
        str | None,
        option("node-ip", "Where other machines reach this one.", "IP", callback=ip_address),
    ] = None
    join_timeout: Annotated[
        float, seconds_option("join-timeout", "How long to wait for the head.", 0)
    ] = 30.0
    probe_port: Annotated[
        int | None, port_option("probe-port", "Answer /livez and /readyz on the node's IP.", 1)
    ] = None
    log_format: Annotated[LogFormat, option("log-format", "For people, or for programs.")] = "text"

    @contextlib.contextmanager
    def process(self, name: str) -> Iterator[Health]:
        """Sets up the log, the probes, and signals that come before there is anything to drain."""
        if self.ray_address:
            split_address(self.ray_address)
        host = self.node_ip or LOOPBACK
        check_ports(host, [("--probe-port", self.probe_port or 0)], "--node-ip")
        set_up_logging(self.log_format, name)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        health = Health()
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            if self.log_format == "json":
                stack.enter_context(printing_json(name))
            if self.probe_port:
                stack.enter_context(answer_probes(health, host, self.probe_port))
            yield health
        logger.info("Stopped.")


@with_flag_groups
def node(
    flags: NodeFlags,
    head: Annotated[bool, typer.Option("--head", help="Start a cluster.")] = False,
    port: Annotated[
        int | None,
        # No variable: Kubernetes sets INSTEP_PORT by itself.
        typer.Option(
            "--port", metavar="PORT", min=0, max=65535, help=f"A head's; {RAY_PORT} by default."
        ),
    ] = None,
    ray_redis: Annotated[
        str | None, option("ray-redis", "Where a head keeps its state across restarts.", "URL")
    ] = None,
    cpus: Annotated[
        int | None,
        option("cpus", "Ranks that may run here. By default the cores; on a head, 0.", "N", min=0),
    ] = None,
    gpus: Annotated[
        int | None,
        option("gpus", "GPUs for them. By default all, if any rank may run.", "N", min=0),
    ] = None,
) -> None:
    """Start a Ray head, or lend this machine to one, for `instep serve --ray-address`.

    Every node needs the same RAY_AUTH_TOKEN.
    """
    if head == bool(flags.ray_address):
        raise typer.BadParameter(
            "give exactly one of the two.", param_hint="--head or --ray-address"
        )
    if not head and (port is not None or ray_redis):
        raise typer.BadParameter(
            "it needs --head.", param_hint="--ray-redis" if ray_redis else "--port"
        )
    if ray_redis:
        RedisUrl.parse(ray_redis)
    with flags.process("node") as health:
        from instep_cluster.serve import keep_node
        from instep_workers.hardware.devices import gpu_count
        from instep_workers.hardware.host import usable_cores

        port = RAY_PORT if port is None else port
        if head:
            check_ports(flags.node_ip or LOOPBACK, [("--port", port)], "--node-ip")
        if cpus is None:
            cpus = 0 if head else usable_cores()
        config = NodeConfig(
            head=flags.ray_address,
            ip=flags.node_ip,
            port=port,
            redis=ray_redis or None,
            cpus=cpus,
            gpus=(gpu_count() if cpus else 0) if gpus is None else gpus,
            join_timeout=flags.join_timeout,
        )
        what = "the head" if head else "a node of the cluster"
        keep_node(config, lambda address: print(f"Ready: {what} at {address}", flush=True), health)
