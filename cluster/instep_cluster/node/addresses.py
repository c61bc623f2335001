"""Reads and tries the addresses that a node is given, before Ray can fail slowly on them."""

import socket
import time
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from instep_core.errors import ConfigError, InstepError
from instep_core.runtime.timers import AwakeClock


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ConfigError(
        f"--ray-address {address!r} is not a head's address; expected one such as 10.0.0.1:6379."
    )


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def wait_for_head(address: str, seconds: float) -> str:
    """Returns the address of this machine from which the head was reached."""
    clock = AwakeClock(longest_gap=30)  # One try may wait long for a name server.
    deadline = clock() + seconds
    while True:
        try:
            with socket.create_connection(split_address(address), timeout=2) as connection:
                return str(connection.getsockname()[0])
        except (OSError, UnicodeError) as error:
            if clock() >= deadline:
                raise InstepError(
                    f"No Ray head answered at {address} within {seconds:g} s ({error}). "
                    "Start one with `instep node --head`, or raise --join-timeout."
                ) from None
        time.sleep(0.25)


@dataclass(frozen=True, slots=True)
class RedisUrl:
    address: str
    """As Ray takes it: with no password."""
    username: str
    password: str = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url.strip())
            if (
                parts.scheme in ("redis", "rediss")
                and parts.hostname
                and parts.path in ("", "/", "/0")
            ):
                return cls(
                    f"{parts.scheme}://{join_address(parts.hostname, parts.port or 6379)}",
                    unquote(parts.username or ""),
                    unquote(parts.password or ""),
                )
        except ValueError:
            pass
        raise ConfigError(
            "--ray-redis is not a URL such as redis://:password@host:6379. "
            "Ray uses only database 0."
        )

    def check(self, seconds: float) -> None:
        """Waits that long for a Redis that is starting, or reading its data."""
        from redis import Redis, RedisError, exceptions

        if self.address.startswith("rediss"):
            return  # Only Ray knows, from its own variables, which certificates to use.
        deadline = time.monotonic() + seconds
        while True:
            try:
                with Redis.from_url(
                    self.address,
                    username=self.username or None,
                    password=self.password or None,
                    socket_timeout=5,
                ) as client:
                    client.ping()
                    return
            except RedisError as error:
                away = isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError)
                refused = isinstance(error, exceptions.AuthenticationError)
                if refused or not away or time.monotonic() >= deadline:
                    raise InstepError(
                        f"--ray-redis: {self.address} cannot be used: {error}"
                    ) from None
            time.sleep(0.25)
