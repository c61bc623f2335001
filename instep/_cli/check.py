"""`instep check`."""

from typing import Annotated

import typer

from instep_core.config import Device
from instep_workers.check.run import Part, run_check


def check(
    device: Annotated[
        Device,
        typer.Option(
            envvar="INSTEP_DEVICE", show_envvar=False, help="auto takes a GPU if there is one."
        ),
    ] = "auto",
    only: Annotated[Part | None, typer.Option(help="Run one part of the check.")] = None,
) -> None:
    """Try this machine's kernels, exactness and speed on random weights."""
    if not run_check(device, only):
        raise typer.Exit(1)
