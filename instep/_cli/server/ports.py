"""Checks that ports are free, before time is spent on a download or on starting Ray."""

import contextlib
import errno
import socket
from collections.abc import Iterable

from instep_core.errors import ConfigError


def check_ports(host: str, ports: Iterable[tuple[str, int]], host_flag: str = "--host") -> None:
    """`ports` pairs each port with the flag that set it."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise _bad_host(host_flag, host) from error
    # Each stays open until the end, so that one port given twice is found too.
    with contextlib.ExitStack() as listeners:
        for flag, port in ports:
            try:
                server = socket.create_server((address[0], port, *address[2:]), family=family)
            except OSError as error:
                if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise _bad_host(host_flag, host) from error
                reason = "is in use" if error.errno == errno.EADDRINUSE else "is not allowed"
                raise ConfigError(
                    f"Port {port} on {host} {reason}. Choose another with {flag}."
                ) from error
            listeners.enter_context(server)


def _bad_host(flag: str, host: str) -> ConfigError:
    advice = " Use 127.0.0.1 for this machine alone, or 0.0.0.0 for every network it is on."
    return ConfigError(
        f"{flag} {host!r} is not an address of this machine.{advice if flag == '--host' else ''}"
    )
