"""`instep serve`."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from instep._cli.flags import ModelArgument, with_settings
from instep._cli.server.config import cluster_config, with_device, with_files
from instep._cli.server.ports import check_ports
from instep._cli.server.process import server_process
from instep._cli.terminal import printable
from instep_cluster.config import ClusterConfig
from instep_cluster.node.addresses import join_address
from instep_cluster.supervision.probes import Health


@with_settings
def serve(model: ModelArgument, **given: Any) -> None:
    """Serve MODEL over OpenAI-compatible HTTP and over gRPC.

    Each flag has an environment variable: INSTEP_HTTP_PORT for --http-port, and so on.
    """
    config = cluster_config(model, given)
    router = config.router
    with server_process(config, "supervisor") as health:
        if config.runs_routers:
            firsts = {"--http-port": router.http_port, "--grpc-port": router.grpc_port}
            ports = [
                (flag, first and first + index)
                for flag, first in firsts.items()
                for index in range(config.routers)
            ]
            check_ports(router.host, ports)
        config = with_files(with_device(config))
        _run(config, health)


def _run(config: ClusterConfig, health: Health) -> None:
    from instep_cluster.serve import serve

    stdout, router = sys.stdout, config.router
    name = printable(router.model_name)
    scheme = "https" if router.access.tls else "http"

    def announce(ports: Sequence[tuple[int, int]]) -> None:
        lines = [
            f"Ready: serving {name} at {scheme}://{join_address(router.host, http_port)}/v1 "
            f"and gRPC {join_address(router.host, grpc_port)}\n"
            for http_port, grpc_port in ports
        ]
        stdout.write("".join(lines) or f"Ready: workers of {name} for {config.ray_address}\n")
        stdout.flush()

    # Scripts read the ready line. Ray would print a page of possible causes for each dead worker.
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        serve(config, announce, health)
