"""`instep status`."""

import json
import os
from typing import Annotated, Any

import typer

from instep._cli.client.connection import ApiKey, TlsCa, Url, connect, raise_for_error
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
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print /v1/cluster as it is.")] = False,
) -> None:
    """Show the workers of a running server."""
    with connect(url, api_key or os.environ.get("INSTEP_ADMIN_KEY"), tls_ca) as client:
        cluster = raise_for_error(client.get("/v1/cluster")).json()
        rows = [
            [_cell(worker, field) for field in COLUMNS.values()] for worker in cluster["workers"]
        ]
    if as_json:
        print(json.dumps(cluster, indent=2))
    else:
        _print_table(rows)


def _cell(worker: dict[str, Any], field: str) -> str:
    value = dict(worker).get(field)
    return "-" if value is None else printable(str(value))


def _print_table(rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*COLUMNS, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Wide enough that no cell is ever cut short.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
