"""Who may call a server: its keys, the hosts and origins that it allows, and its certificate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep_core.errors import ConfigError
from instep_core.keys import check_not_empty, split_keys
from instep_core.settings import ACCESS, ListOf, Repeated, Text, setting
from instep_router.access.key_files import (
    Entry,
    KeySources,
    can_reread,
    digest_of,
    read_entries,
    resolve,
)
from instep_router.access.keyring import Keyring, Terms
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
        ACCESS,
        Repeated("PATH"),
        None,
        "A file or a folder of such keys, with their [names, weights and limits](shares.md). "
        "It is reloaded when it changes.",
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

    keyring: Keyring = field(default_factory=Keyring, hash=False)
    key_sources: KeySources = field(default=KeySources(), compare=False)
    sites: Sites = field(default_factory=Sites)
    tls: TlsFiles | None = None

    @property
    def api_keys(self) -> Mapping[bytes, Terms]:
        """By digest, as are `admin_keys`."""
        return self.keyring.keys.api

    @property
    def admin_keys(self) -> Mapping[bytes, Terms]:
        return self.keyring.keys.admin


def read_access(**settings: Any) -> Access:
    """From the fields of `AccessSettings`. Each router reads the TLS files on its own machine."""
    given = AccessSettings(**settings)
    tls_cert, tls_key = given.tls_cert, given.tls_key
    sources = _key_sources(given)
    keys = resolve(sources.read())
    if bool(tls_cert) != bool(tls_key):
        present, missing = ("cert", "key") if tls_cert else ("key", "cert")
        raise ConfigError(f"--tls-{present} is set without --tls-{missing}. Set both, or neither.")
    return Access(
        keyring=Keyring(keys),
        key_sources=sources,
        sites=Sites.read(given.allowed_hosts, given.allowed_origins),
        tls=TlsFiles.at(tls_cert, tls_key) if tls_cert and tls_key else None,
    )


def _key_sources(given: AccessSettings) -> KeySources:
    fixed: list[Entry] = []
    files: list[tuple[str, bool]] = []
    for flag, texts, paths, admin in (
        ("api-key", given.api_key, given.api_key_file, False),
        ("admin-key", given.admin_key, given.admin_key_file, True),
    ):
        for text in _listed(texts):
            check_not_empty(flag, text)
            keys = split_keys(f"--{flag}", text) if text else ()
            fixed += (Entry(digest_of(key, f"--{flag}"), admin, f"--{flag}") for key in keys)
        for path in _listed(paths):
            check_not_empty(f"{flag}-file", path)
            if path and can_reread(path):
                files.append((path, admin))
            elif path:
                fixed += read_entries(path, admin)
    return KeySources(tuple(fixed), tuple(files))


def _listed(values: Values) -> Sequence[str | None]:
    return [values] if isinstance(values, str) else values or [None]
