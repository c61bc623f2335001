"""The line between rank 0 and one other rank. It carries orders, and ends when either dies."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

_GREETING_SECONDS = 10
_FAREWELL_SECONDS = 1
# A machine that vanishes closes nothing. These find that out in about half a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Channel:
    """Messages are pickled, so each end first proves that it knows the secret."""

    def __init__(self, line: socket.socket, secret: bytes, *, accepted: bool) -> None:
        """Raises OSError if the other end does not."""
        line.setblocking(True)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._line = line
        self._connection: Connection[object, object] = Connection(os.dup(line.fileno()))
        self._reader: threading.Thread | None = None
        self._sending = threading.Lock()
        steps = [deliver_challenge, answer_challenge]
        try:
            # Whoever calls may have to wait for rank 0 to start, but must not keep it waiting.
            self._limit(socket.SO_RCVTIMEO, _GREETING_SECONDS if accepted else 0)
            for step in steps if accepted else reversed(steps):
                step(self._connection, secret)
            self._limit(socket.SO_RCVTIMEO, 0)
        except (AssertionError, AuthenticationError, EOFError, OSError) as error:
            self.close()
            raise ConnectionError("the other end left, or does not know the secret") from error

    def send(self, message: object) -> None:
        """A broken line is reported to the reader."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> object:
        """None once the line has ended."""
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return None

    def listen(self, deliver: Callable[[object], None]) -> None:
        """Delivers each message, and at last None, from a thread that never lets a sender wait."""

        def read() -> None:
            try:
                while (message := self.receive()) is not None:
                    deliver(message)
            finally:
                deliver(None)

        self._reader = threading.Thread(target=read, name="instep-rank", daemon=True)
        self._reader.start()

    def hang_up(self, last_words: object = None) -> None:
        """Safe from any thread, and quick even if the other end has stopped reading."""
        if last_words is not None and self._sending.acquire(timeout=_FAREWELL_SECONDS):
            with contextlib.suppress(OSError):
                self._limit(socket.SO_SNDTIMEO, _FAREWELL_SECONDS)
                self._connection.send(last_words)
            self._sending.release()
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        if self._reader:
            self._reader.join()
        with self._sending:
            self._connection.close()
        self._line.close()

    def _limit(self, option: int, seconds: int) -> None:
        self._line.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))
