"""Who may call a server: its keys, the hosts and origins that it allows, and its certificate."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from instep_core.errors import ConfigError
from instep_core.keys import MAX_KEYS, read_keys, split_keys
from instep_core.settings import ACCESS, ListOf, Repeated, Text, setting
from instep_router.access.sites import Sites
from instep_router.access.tls import TlsFiles

Values = str | Sequence[str] | None
"""The value, or values, of a flag that may be repeated."""


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class AccessSettings:
    """The access flags as they were given, secrets included. `read_access` reads them."""

    api_key: Values = setting(
        ACCESS,
        Repeated("KEY", secret=True),
        None,
        "A [key](security.md#keys) that callers need. "
        "Prefer `--api-key-file` or `INSTEP_API_KEY`, since `ps` shows flags.",
        in_chart=False,
    )
    api_key_file: Values = setting(
        ACCESS, Repeated("PATH"), None, "A file or a folder of such keys."
    )
    admin_key: Values = setting(
        ACCESS,
        Repeated("KEY", secret=True),
        None,
        "A key to drain, scale and reset caches. With no keys at all, only "
        "[this machine](security.md#administration-without-a-key) may.",
        in_chart=False,
    )
    admin_key_file: Values = setting(
        ACCESS, Repeated("PATH"), None, "A file or a folder of such keys.", in_chart=False
    )
    allowed_hosts: Sequence[str] = setting(
        ACCESS,
        ListOf(str, "HOST,..."),
        (),
        "[Host names](security.md#host-names) to answer to, beside `localhost` and IP addresses.",
    )
    allowed_origins: Sequence[str] = setting(
        ACCESS,
        ListOf(str, "ORIGIN,..."),
        (),
        "[Web pages](security.md#web-pages) that may call, such as `https://a.com`. They get CORS.",
    )
    tls_cert: str | None = setting(
        ACCESS,
        Text("FILE"),
        None,
        "A PEM certificate chain, for [TLS](security.md#tls) on both ports.",
    )
    tls_key: str | None = setting(ACCESS, Text("FILE"), None, "The certificate's private key.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """A server's access rules. They hold no secret, so they may travel between machines.

    By default no key is needed, no web page may call, and connections are plain.
    """

    api_keys: tuple[bytes, ...] = field(default=(), repr=False)
    """Digests, as are `admin_keys`."""
    admin_keys: tuple[bytes, ...] = field(default=(), repr=False)
    sites: Sites = field(default_factory=Sites)
    tls: TlsFiles | None = None


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(b"instep-key:" + key).digest()


def read_access(**settings: Any) -> Access:
    """From the fields of `AccessSettings`. Each router reads the TLS files on its own machine."""
    given = AccessSettings(**settings)
    tls_cert, tls_key = given.tls_cert, given.tls_key
    api_keys = _read_all("api-key", given.api_key, given.api_key_file)
    admin_keys = _read_all("admin-key", given.admin_key, given.admin_key_file)
    if set(api_keys) & set(admin_keys):
        raise ConfigError(
            "An administration key is also an API key, so every holder of it could drain the "
            "cluster. Give --admin-key a key of its own."
        )
    if bool(tls_cert) != bool(tls_key):
        present, missing = ("cert", "key") if tls_cert else ("key", "cert")
        raise ConfigError(f"--tls-{present} is set without --tls-{missing}. Set both, or neither.")
    return Access(
        api_keys=tuple(key_digest(key.encode()) for key in api_keys),
        admin_keys=tuple(key_digest(key.encode()) for key in admin_keys),
        sites=Sites.read(given.allowed_hosts, given.allowed_origins),
        tls=TlsFiles.at(tls_cert, tls_key) if tls_cert and tls_key else None,
    )


def _read_all(flag: str, texts: Values, paths: Values) -> list[str]:
    """A file may be a pipe, so each is read once."""
    first_text, *more_texts = _listed(texts)
    first_path, *more_paths = _listed(paths)
    keys = read_keys(flag, first_text, first_path)
    for text in more_texts:
        keys += split_keys(f"--{flag}", text or "")
    for path in more_paths:
        keys += read_keys(flag, first_text, path)
    keys = list(dict.fromkeys(keys))
    if len(keys) > MAX_KEYS:
        raise ConfigError(f"--{flag} has {len(keys)} keys; the limit is {MAX_KEYS}.")
    return keys


def _listed(values: Values) -> Sequence[str | None]:
    return [values] if isinstance(values, str) else values or [None]
