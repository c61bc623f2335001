"""The control connection between rank 0 and one other rank. It ends when either dies."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

_HANDSHAKE_SECONDS = 10
_LAST_MESSAGE_SECONDS = 1
# A machine that vanishes closes nothing. These find that out in about half a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Channel:
    """A TCP connection for pickled messages. Each end first proves that it knows the secret."""

    def __init__(self, sock: socket.socket, secret: bytes, *, accepted: bool) -> None:
        """Raises OSError if the other end does not know the secret."""
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._socket = sock
        self._connection: Connection[object, object] = Connection(os.dup(sock.fileno()))
        self._reader: threading.Thread | None = None
        self._sending = threading.Lock()
        steps = [deliver_challenge, answer_challenge]
        try:
            # The connecting rank may wait for rank 0 to start, but must not keep it waiting.
            self._limit(socket.SO_RCVTIMEO, _HANDSHAKE_SECONDS if accepted else 0)
            for step in steps if accepted else reversed(steps):
                step(self._connection, secret)
            self._limit(socket.SO_RCVTIMEO, 0)
        except (AssertionError, AuthenticationError, EOFError, OSError) as error:
            self.close()
            raise ConnectionError("the other end left, or does not know the secret") from error

    def send(self, message: object) -> None:
        """A broken connection is reported to the reader."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> object:
        """None once the connection has ended."""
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

    def hang_up(self, last_message: object = None) -> None:
        """Safe from any thread, and quick even if the other end has stopped reading."""
        if last_message is not None and self._sending.acquire(timeout=_LAST_MESSAGE_SECONDS):
            with contextlib.suppress(OSError):
                self._limit(socket.SO_SNDTIMEO, _LAST_MESSAGE_SECONDS)
                self._connection.send(last_message)
            self._sending.release()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        if self._reader:
            self._reader.join()
        with self._sending:
            self._connection.close()
        self._socket.close()

    def _limit(self, option: int, seconds: int) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))
