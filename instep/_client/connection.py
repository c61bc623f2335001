"""What a client's arguments and variables say about reaching a server."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import grpc

from instep._api.arguments import given_options
from instep_core.errors import ConfigError
from instep_core.keys import authorization, read_certificates

Target = str | Sequence[str] | None

_WEB = ("http:", "https:")

_CHANNEL_OPTIONS = (
    # Replies with scores can be far larger than gRPC's default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # A server that vanished is noticed, and one that came back is found again soon.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.dns_min_time_between_resolutions_ms", 2_000),
    # Or a new client would inherit another's wait after a failed connection.
    ("grpc.use_local_subchannel_pool", 1),
)


class ClientSettings(TypedDict, total=False):
    timeout: float | None
    api_key: str | None
    admin_key: str | None
    tls: bool | None
    tls_ca: str | os.PathLike[str] | None
    resume_timeout: float | None


@dataclass(frozen=True, slots=True)
class Route:
    """The address and options of one channel, which balances over the routers behind `target`."""

    target: str
    credentials: grpc.ChannelCredentials | None
    only_serving: bool

    def open(self, library: Any) -> Any:
        """`library` is `grpc` or `grpc.aio`. The first call connects."""
        config: dict[str, object] = {"loadBalancingConfig": [{"round_robin": {}}]}
        if self.only_serving:
            config["healthCheckConfig"] = {"serviceName": ""}
        options = (*_CHANNEL_OPTIONS, ("grpc.service_config", json.dumps(config)))
        if self.credentials:
            return library.secure_channel(self.target, self.credentials, options)
        return library.insecure_channel(self.target, options)


@dataclass(frozen=True, slots=True, kw_only=True)
class ConnectionConfig:
    """A client's checked settings."""

    targets: tuple[str, ...]
    credentials: grpc.ChannelCredentials | None
    timeout: float | None
    resume_timeout: float
    authorization: str | None = field(repr=False)
    admin_authorization: str | None = field(repr=False)


def read_connection_config(target: Target, settings: ClientSettings) -> ConnectionConfig:
    given = given_options(settings, ClientSettings)
    timeout, resume_timeout = given.get("timeout"), given.get("resume_timeout", 30.0)
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise ConfigError(f"timeout is {timeout!r}; expected seconds above 0, or None.")
    if not (isinstance(resume_timeout, int | float) and resume_timeout >= 0):
        raise ConfigError(f"resume_timeout is {resume_timeout!r}; expected 0 or more seconds.")
    ordinary = _authorization("api_key", given)
    return ConnectionConfig(
        targets=_targets(target),
        credentials=_credentials(given),
        timeout=timeout,
        resume_timeout=resume_timeout,
        authorization=ordinary,
        admin_authorization=_authorization("admin_key", given) or ordinary,
    )


def _targets(target: Target) -> tuple[str, ...]:
    if target is None:
        port = os.environ.get("INSTEP_GRPC_PORT", "")
        return (f"127.0.0.1:{port if port.isdecimal() else 50051}",)
    targets = tuple(target) if isinstance(target, list | tuple) else (target,)
    usable = tuple(
        one for one in targets if isinstance(one, str) and one and not one.startswith(_WEB)
    )
    if not targets or len(usable) < len(targets):
        raise ConfigError(
            f"target is {target!r}; expected the server's gRPC address, such as "
            "'127.0.0.1:50051', or a list of them. The server's ready line shows it."
        )
    return usable


def _setting(name: str, given: dict[str, Any]) -> tuple[str, Any]:
    """Where the value is from, and the value."""
    variable = f"INSTEP_{name.upper()}"
    return (name, given[name]) if name in given else (variable, os.environ.get(variable))


def _authorization(name: str, given: dict[str, Any]) -> str | None:
    source, key = _setting(name, given)
    if not isinstance(key, str | None):
        raise ConfigError(f"{name} is of type {type(key).__name__}; expected a string.")
    return authorization(source, key) if key else None


def _credentials(given: dict[str, Any]) -> grpc.ChannelCredentials | None:
    tls = given.get("tls")
    if not isinstance(tls, bool | None):
        raise ConfigError(f"tls is {tls!r}; expected True or False. A file goes in tls_ca.")
    if tls is False:
        if "tls_ca" in given:
            raise ConfigError("tls_ca is set, but tls is False. Leave one of them out.")
        return None
    source, path = _setting("tls_ca", given)
    if not isinstance(path, str | os.PathLike | None):
        raise ConfigError(f"tls_ca is of type {type(path).__name__}; expected a file's path.")
    if path:
        return grpc.ssl_channel_credentials(read_certificates(source, path).encode())
    return grpc.ssl_channel_credentials() if tls else None
