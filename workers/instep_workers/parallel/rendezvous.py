"""Where a worker's ranks find rank 0. Importing this module does not import torch."""

import secrets
import socket

from instep_core.errors import ConfigError, DeviceFaultError
from instep_workers.parallel.channel import Channel

LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 30


def listen_on(host: str) -> socket.socket:
    """On a free port of that address alone."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=128)
    except OSError as error:
        raise ConfigError(
            f"The ranks cannot listen on {host}: {error.strerror}. Name an address of this machine."
        ) from error


class Rendezvous:
    """Rank 0's listening socket, and the secret that admits a rank. It serves one worker."""

    def __init__(
        self, host: str = LOOPBACK, step_timeout: float = 600.0, join_timeout: float = 600.0
    ) -> None:
        """Ranks wait for one another for `step_timeout` seconds within a step.

        That ends a group with a frozen rank. One that has died is noticed at once.
        """
        self.host, self.step_timeout, self.join_timeout = host, step_timeout, join_timeout
        self._listener = listen_on(host)
        self._secret = secrets.token_hex(16)
        self.address = f"{self._secret}@{host}:{self._listener.getsockname()[1]}"
        """For `follow`. It holds a secret."""

    def accept(self, timeout: float) -> Channel | None:
        """None after a timeout or a failed handshake."""
        self._listener.settimeout(timeout)
        try:
            return Channel(self._listener.accept()[0], self._secret.encode(), accepted=True)
        except OSError:
            return None

    def close(self) -> None:
        self._listener.close()


def call_leader(address: str) -> Channel:
    secret, _, place = address.partition("@")
    host, _, port = place.rpartition(":")
    try:
        sock = socket.create_connection((host, int(port)), _CONNECT_SECONDS)
        return Channel(sock, secret.encode(), accepted=False)
    except OSError as error:
        raise DeviceFaultError(f"Cannot reach rank 0 at {place}: {error}.") from error
