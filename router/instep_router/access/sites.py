"""Which host names a server answers to, and which web pages may call it.

A browser sends any page's request to any address, loopback included, and names the page in
`Origin`. A page can also point its own name at this server (DNS rebinding); `Host` shows that.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from instep_core.errors import ConfigError

ANY = "*"
OPAQUE_ORIGIN = "null"
"""What a local file sends, and what any page can send from a sandboxed frame."""

_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[^\s:/?#@\[\]\\,]+)(?::([0-9]{1,5}|\*))?")
_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


@dataclass(frozen=True, slots=True)
class Authority:
    """A host and its port, in lower case. An IPv6 address has no brackets."""

    host: str
    port: str = ""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = _AUTHORITY.fullmatch(text.lower())
        return cls(found[1].strip("[]").removesuffix("."), found[2] or "") if found else None


@dataclass(frozen=True, slots=True)
class Origin:
    scheme: str
    host: str
    port: str = ""
    """Empty for the scheme's default."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        scheme, separator, rest = text.lower().partition("://")
        if not separator or not _SCHEME.fullmatch(scheme):
            return None
        # Desktop apps send `file://`, with no host.
        if not rest and scheme not in _DEFAULT_PORTS:
            return cls(scheme, "")
        if not (authority := Authority.parse(rest)):
            return None
        port = "" if authority.port == _DEFAULT_PORTS.get(scheme) else authority.port
        return cls(scheme, authority.host, port)

    def covers(self, other: "Origin") -> bool:
        """This origin may have wildcards, as `--allowed-origins` allows."""
        return (
            self.scheme == other.scheme
            and _covers(self.host, other.host)
            and self.port in (ANY, other.port)
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Sites:
    """What `--allowed-hosts` and `--allowed-origins` list."""

    hosts: tuple[str, ...] = ()
    origins: tuple[Origin, ...] = ()
    any_origin: bool = False
    opaque_origin: bool = False

    @classmethod
    def read(cls, hosts: Iterable[str] = (), origins: Iterable[str] = ()) -> Self:
        listed = list(origins)
        return cls(
            hosts=tuple(map(_read_host, hosts)),
            origins=tuple(_read_origin(o) for o in listed if o not in (ANY, OPAQUE_ORIGIN)),
            any_origin=ANY in listed,
            opaque_origin=OPAQUE_ORIGIN in listed,
        )

    def allows_host(self, host: str) -> bool:
        """No page can rebind an IP address or `localhost`, so those need no listing."""
        return (
            _address(host) is not None
            or is_loopback(host)
            or any(_covers(pattern, host) for pattern in self.hosts)
        )

    def allows_origin(self, origin: str) -> bool:
        opaque = self.opaque_origin and origin == OPAQUE_ORIGIN
        return self.any_origin or opaque or self.names_origin(origin)

    def names_origin(self, origin: str) -> bool:
        """Leaves out `*` and `null`, which let in every page on the web."""
        page = Origin.parse(origin)
        return page is not None and any(listed.covers(page) for listed in self.origins)

    def is_own_origin(self, origin: str, host_header: str) -> bool:
        """The scheme is not compared, because a proxy in front may have ended TLS."""
        page = Origin.parse(origin)
        return (
            page is not None
            and page.scheme in _DEFAULT_PORTS
            and page == Origin.parse(f"{page.scheme}://{host_header}")
            and self.allows_host(page.host)
        )


def own_names(listen_host: str) -> frozenset[str]:
    """Names that mean this machine without being listed, and that no web site can own."""
    # Containers reach a port on their host, published ones included, by the last two.
    names = (listen_host, socket.gethostname(), "host.docker.internal", "host.containers.internal")
    return frozenset(name.lower().removesuffix(".") for name in names)


def is_loopback(host: str) -> bool:
    if address := _address(host):
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    # Most hosts that are names fail here, without the cost of two exceptions.
    if not (host[-1:].isdigit() or ":" in host):
        return None
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _covers(pattern: str, host: str) -> bool:
    return pattern in (ANY, host) or (pattern.startswith("*.") and host.endswith(pattern[1:]))


def _host_pattern(host: str) -> str | None:
    """The host as a browser sends it. None if it is no name, address or wildcard."""
    if address := _address(host):
        return str(address)
    try:
        host = host.encode("idna").decode()
    except UnicodeError:
        return None
    return host if host == ANY or _NAME.fullmatch(host) else None


def _read_host(entry: str) -> str:
    """A port is ignored, since forwarding and proxies change it."""
    authority = Authority.parse(entry) or Authority(entry.lower())
    if host := _host_pattern(authority.host):
        return host
    raise ConfigError(
        f"--allowed-hosts has {entry!r}; expected a name such as llm.example.com or "
        "*.example.com, with no scheme or path, or * for any."
    )


def _read_origin(entry: str) -> Origin:
    # An address bar shows a slash after the origin.
    if origin := Origin.parse(entry) or Origin.parse(entry.removesuffix("/")):
        host = origin.host and _host_pattern(origin.host)
        if host is not None:
            return Origin(origin.scheme, host, origin.port)
    raise ConfigError(
        f"--allowed-origins has {entry!r}; expected a scheme and a host with no path, such as "
        "https://app.example.com, http://localhost:3000 or vscode-webview://*, or * for any."
    )
