"""Finds a busy port before a download or Ray has cost any time."""

import contextlib
import errno
import socket
from collections.abc import Mapping

from instep_core.errors import ConfigError


def check_ports(host: str, ports: Mapping[str, int]) -> None:
    """`ports` maps each flag to its value."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise _bad_host(host) from error
    # Each stays open until the end, so that one port given twice is found too.
    with contextlib.ExitStack() as listeners:
        for flag, port in ports.items():
            try:
                server = socket.create_server((address[0], port, *address[2:]), family=family)
            except OSError as error:
                if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise _bad_host(host) from error
                reason = "is in use" if error.errno == errno.EADDRINUSE else "is not allowed"
                raise ConfigError(
                    f"Port {port} on {host} {reason}. Choose another with {flag}, "
                    "or 0 for any free port."
                ) from error
            listeners.enter_context(server)


def _bad_host(host: str) -> ConfigError:
    return ConfigError(
        f"--host {host!r} is not an address of this machine. "
        "Use 127.0.0.1 for this machine alone, or 0.0.0.0 for every network it is on."
    )
