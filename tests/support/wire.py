"""A TCP relay that breaks connections as a dying router does: with no goodbye."""

import contextlib
import math
import select
import socket
import threading


class Wire:
    """Each connection breaks once `budget` bytes have come from the server. A context manager."""

    def __init__(self, target, budget=math.inf):
        host, _, port = target.rpartition(":")
        self.budget = budget
        self.breaks = 0
        self._server = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """For good."""
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = (self._listener.accept()[0], socket.create_connection(self._server))
                self._sockets += pair
                threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, client, server):
        left = self.budget
        with client, server, contextlib.suppress(OSError):
            while left > 0:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(65536 if source is client else min(65536, left))):
                    return
                (server if source is client else client).sendall(data)
                left -= len(data) if source is server else 0
            self.breaks += 1
