"""Runs the HTTP frontend on the router's own event loop."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from instep_core.errors import ConfigError
from instep_router.access.tls import TlsIdentity
from instep_router.frontends.body_memory import BodyClaim
from instep_router.frontends.http.connection import TimeoutProtocol
from instep_router.frontends.http.shared.body import CLAIM
from instep_router.limits.pacing import STARTS

_BACKLOG = 2048
_SHUTDOWN_SECONDS = 2
# Longer than clients and load balancers keep idle connections, so that they are the ones to close.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ConfigError(
            f"Cannot listen for HTTP on {host}:{port}: {reason}. "
            "Choose another --http-port or --host."
        ) from None
    # Connections inherit this. Without it, each small write of a stream waits for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Paced:
    """Starts requests a few at a time, and counts each one's body until it is answered."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":  # A probe must not wait behind them.
            await STARTS.wait()
        with BodyClaim() as scope[CLAIM]:
            await self._app(scope, receive, send)


class _SignalFreeServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpFrontend:
    def __init__(
        self, app: ASGIApp, listener: socket.socket, client_timeout: float, tls: TlsIdentity | None
    ) -> None:
        connection: Any = partial(TimeoutProtocol, timeout=client_timeout)
        self._listener = listener
        self._server = _SignalFreeServer(
            uvicorn.Config(
                _Paced(app),
                http=connection,
                ssl_context_factory=(lambda *_: tls.context) if tls else None,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
        )
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> int:
        """Returns the port. The socket listens already, so early callers wait in its backlog."""
        self._task = asyncio.create_task(self._server.serve([self._listener]))
        port: int = self._listener.getsockname()[1]
        return port

    async def drain(self) -> None:
        """Closes the port and idle connections, and returns once every request has its answer.

        uvicorn's own shutdown would also wait for idle TLS clients to acknowledge the close.
        """
        for server in self._server.servers:
            server.close()
        state = self._server.server_state
        for connection in list(state.connections):
            connection.shutdown()
        while state.tasks:
            await asyncio.wait(state.tasks)

    async def stop(self) -> None:
        if self._task:
            self._server.should_exit = True
            await self._task
