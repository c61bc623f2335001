"""`instep check`."""

from pathlib import Path
from typing import Annotated

import typer

from instep_core.config import Device
from instep_workers.check.case import Part
from instep_workers.check.report import DEFAULT_REPORT
from instep_workers.check.run import DEFAULT_TIMEOUT, run_check


def check(
    *,
    device: Annotated[
        Device,
        typer.Option(
            envvar="INSTEP_DEVICE", show_envvar=False, help="auto takes a GPU if there is one."
        ),
    ] = "auto",
    only: Annotated[Part | None, typer.Option(help="Run one part of the check.")] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run this case. It may have wildcards, and be repeated."),
    ] = None,
    list_cases: Annotated[bool, typer.Option("--list", help="Name the cases, and stop.")] = False,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Cases at once. By default, what the cores and memory allow."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="A case that takes longer fails.")
    ] = DEFAULT_TIMEOUT,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help=f"For the report, in place of {DEFAULT_REPORT}."),
    ] = None,
) -> None:
    """Try this machine's kernels, exactness, ranks and speed on random weights."""
    passed = run_check(
        device,
        only,
        case or (),
        list_cases=list_cases,
        jobs=jobs,
        timeout=timeout,
        report_path=report,
    )
    if not passed:
        raise typer.Exit(1)
