"""`/livez` and `/readyz`, for whatever keeps this process running."""

import asyncio
import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import NoReturn

from instep_core.runtime.timers import AwakeClock

HUNG_SECONDS = 30.0


class Health:
    """The state behind the probes. The process is alive unless its supervising loop hangs."""

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self.ready: Callable[[], bool] = lambda: False
        self._clock = clock or AwakeClock(HUNG_SECONDS / 2)
        self._last_beat: float | None = None

    def alive(self) -> bool:
        return self._last_beat is None or self._clock() - self._last_beat < HUNG_SECONDS

    def alive_and_ready(self) -> bool:
        return self.alive() and self.ready()

    async def beat(self) -> NoReturn:
        while True:
            self._last_beat = self._clock()
            await asyncio.sleep(1)


@contextlib.contextmanager
def answer_probes(health: Health, host: str, port: int) -> Iterator[None]:
    """On threads of its own, so that it answers during a download too."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            checks = {"/livez": health.alive, "/readyz": health.alive_and_ready}
            check = checks.get(self.path.partition("?")[0])
            self.send_response(404 if check is None else 200 if check() else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = True
        daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            """A prober that hangs up is not worth a traceback."""

    with Server((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
