"""`instep drain` and `instep scale`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from instep._cli.client.connection import (
    TIMEOUT_SECONDS,
    AdminKey,
    TlsCa,
    Url,
    connect,
    raise_for_error,
)
from instep._cli.flags import not_blank
from instep._cli.terminal import printable


def drain(
    worker: Annotated[
        str,
        typer.Argument(metavar="WORKER", help="An id from `instep status`.", callback=not_blank),
    ],
    url: Url = None,
    admin_key: AdminKey = None,
    tls_ca: TlsCa = None,
) -> None:
    """Replace a worker, once its requests have finished or moved."""
    _post("drain", {"worker": worker}, url, admin_key, tls_ca)
    print(f"Draining {printable(worker)}. `instep status` shows its replacement.")


def scale(
    workers: Annotated[int, typer.Argument(metavar="N", min=1, help="Copies of the model.")],
    url: Url = None,
    admin_key: AdminKey = None,
    tls_ca: TlsCa = None,
) -> None:
    """Change the number of workers. Those that leave drain first."""
    _post("scale", {"workers": workers}, url, admin_key, tls_ca)
    print(f"Scaling to {workers}. `instep status` shows how far it is.")


def _post(route: str, body: object, url: str | None, key: str | None, tls_ca: Path | None) -> None:
    import httpx

    # The server bounds the wait, by --stall-timeout or --placement-timeout.
    timeout = httpx.Timeout(TIMEOUT_SECONDS, read=None)
    # Without any key, the server would ask for an API key, and not for the one that is missing.
    with connect(url, key or os.environ.get("INSTEP_API_KEY"), tls_ca) as client:
        raise_for_error(client.post(f"/v1/cluster/{route}", json=body, timeout=timeout))
