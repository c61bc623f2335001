"""`instep drain`, `instep scale` and `instep load-weights`."""

import os
from pathlib import Path
from typing import Annotated, Any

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
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Needed if the server has several.")
    ] = None,
    url: Url = None,
    admin_key: AdminKey = None,
    tls_ca: TlsCa = None,
) -> None:
    """Change the number of workers. Those that leave drain first."""
    _post(
        "scale", {"workers": workers} | ({"model": model} if model else {}), url, admin_key, tls_ca
    )
    print(f"Scaling to {workers}. `instep status` shows how far it is.")


def load_weights(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FOLDER", help="A folder or a GGUF file on the server.", callback=not_blank
        ),
    ],
    model: Annotated[
        str, typer.Option("--model", metavar="NAME", help="Which, on a server with several.")
    ] = "",
    adapter: Annotated[
        str, typer.Option("--adapter", metavar="NAME", help="Load a LoRA adapter under this name.")
    ] = "",
    url: Url = None,
    admin_key: AdminKey = None,
    tls_ca: TlsCa = None,
) -> None:
    """Give a model new weights while it serves. Running requests finish on the old ones."""
    # The server would look for a relative path in its own working directory.
    source = str(path.absolute()) if (path := Path(source)).exists() else source
    body = {"source": source, "model": model, "adapter": adapter}
    served = _post("weights", body, url, admin_key, tls_ca)
    print(printable(f"{served['model']} now has the fingerprint {served['system_fingerprint']}."))


def _post(route: str, body: object, url: str | None, key: str | None, tls_ca: Path | None) -> Any:
    import httpx

    # The server bounds the wait, by --stall-timeout, --placement-timeout or --load-timeout.
    timeout = httpx.Timeout(TIMEOUT_SECONDS, read=None)
    # Without any key, the server would ask for an API key, and not for the one that is missing.
    with connect(url, key or os.environ.get("INSTEP_API_KEY"), tls_ca) as client:
        reply = client.post(f"/v1/cluster/{route}", json=body, timeout=timeout)
        return raise_for_error(reply).json()
