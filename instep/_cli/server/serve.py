"""`instep serve`."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from instep._cli.flags import with_settings
from instep._cli.server.models import prepared, server_config
from instep._cli.server.ports import check_ports
from instep._cli.server.process import server_process
from instep._cli.terminal import printable
from instep_cluster.config import ClusterConfig
from instep_cluster.node.addresses import join_address
from instep_cluster.supervision.probes import Health


@with_settings
def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL...",
            help="A Hugging Face name, a folder of safetensors, a GGUF file or owner/repo:Q4_K_M. "
            "Requests that name no model go to the first.",
            show_default=False,
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--config",
            envvar="INSTEP_CONFIG",
            show_envvar=False,
            metavar="FILE",
            help="A YAML file of models, each with its own settings, in place of MODEL.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Runs just this one of the models. Repeat it for more."),
    ] = None,
    **given: Any,
) -> None:
    """Serve one MODEL, or several, over OpenAI-compatible HTTP and over gRPC.

    Each flag has an environment variable: INSTEP_HTTP_PORT for --http-port, and so on.
    """
    # Read here, since the parser would split a path at its spaces.
    sources = models or list(filter(None, [os.environ.get("INSTEP_MODEL")]))
    if not all(map(str.strip, sources)):
        raise typer.BadParameter("it is empty.", param_hint="MODEL")
    config = server_config(sources, file, only or (), given)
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
        _run(prepared(config), health)


def _run(config: ClusterConfig, health: Health) -> None:
    from instep_cluster.serve import serve

    stdout, router = sys.stdout, config.router
    scheme = "https" if router.access.tls else "http"

    def announce(ports: Sequence[tuple[int, int]], models: Sequence[str]) -> None:
        name = ", ".join(map(printable, models))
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
