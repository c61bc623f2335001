"""`instep status`."""

import json
import os
from typing import Annotated, Any

import typer

from instep._cli.client.connection import ApiKey, OneModel, TlsCa, Url, connect, raise_for_error
from instep._cli.terminal import printable

# Each heading, and the field of a worker in /v1/cluster that it shows.
COLUMNS = {
    "WORKER": "id",
    "STATE": "state",
    "PID": "pid",
    "RUNNING": "running",
    "WAITING": "waiting",
    "PAGES USED": "pages_in_use",
    "CACHED": "pages_cached",
    "TOTAL": "pages_total",
    "KERNELS": "kernels",
}


def status(
    url: Url = None,
    model: OneModel = None,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print /v1/cluster as it is.")] = False,
) -> None:
    """Show the workers of a running server."""
    from instep._cli.client.gpu_table import GPU_HEADINGS, GpuStats, gpu_rows

    with connect(url, api_key or os.environ.get("INSTEP_ADMIN_KEY"), tls_ca) as client:
        cluster = raise_for_error(
            client.get("/v1/cluster", params={"model": model} if model else None)
        ).json()
        models = cluster.get("models", ())
        columns = COLUMNS | {"MODEL": "model"} if len(models) > 1 else COLUMNS
        rows = [
            [_cell(worker, field) for field in columns.values()] for worker in cluster["workers"]
        ]
        gpus = [
            row
            for worker in cluster["workers"]
            for row in gpu_rows(
                _cell(worker, "id"), map(GpuStats.model_validate, worker.get("gpus", ()))
            )
        ]
        down = [printable(each["id"]) for each in models if not each["serving"]]
    if as_json:
        print(json.dumps(cluster, indent=2))
    else:
        _print_table(list(columns), rows)
        if gpus:
            print()
            _print_table(list(GPU_HEADINGS), gpus)
        for name in down if len(models) > 1 else ():
            print(f"{name} is not serving.")


def _cell(worker: dict[str, Any], field: str) -> str:
    value = dict(worker).get(field)
    return "-" if value is None else printable(str(value))


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Wide enough that no cell is ever cut short.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
