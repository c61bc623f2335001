"""`instep top`."""

import contextlib
import time
from typing import Annotated

import typer

from instep._cli.client.connection import ApiKey, OneModel, TlsCa, Url, connect
from instep_core.errors import InstepError

_INTERVALS = (0.1, 3600)


def top(
    url: Url = None,
    model: OneModel = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Between updates.")] = 2.0,
    once: Annotated[bool, typer.Option("--once", help="Print one update, and exit.")] = False,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
) -> None:
    """Watch a server's workers, load and caches. Ctrl-C ends it."""
    from rich.console import Console
    from rich.live import Live

    from instep._cli.client.top_stats import ServerStats, fetch_stats
    from instep._cli.client.top_view import view

    if not _INTERVALS[0] <= interval <= _INTERVALS[1]:
        raise typer.BadParameter("expected {} to {}.".format(*_INTERVALS), param_hint="--interval")

    def read() -> ServerStats:
        with connect(url, api_key, tls_ca) as client:
            return fetch_stats(client, model)

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        before = now = read()
        live = None
        if console.is_terminal and not once:
            live = Live(view(before, now), console=console, screen=True, auto_refresh=False)
            stack.enter_context(live).refresh()
        while True:
            time.sleep(interval)
            try:
                before, now, problem = now, read(), ""
            except InstepError as error:
                # Keep polling: the server may be restarting.
                if once:
                    raise
                problem = str(error)
            if live:
                live.update(view(before, now, problem), refresh=True)
            else:
                console.print(view(before, now, problem))
            if once:
                return
