"""A server's keys, sites and certificate. It holds no secret, so it may travel between machines."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from instep_core.errors import ConfigError
from instep_core.keys import MAX_KEYS, read_keys, split_keys
from instep_router.access.sites import Sites
from instep_router.access.tls import TlsFiles

Values = str | Sequence[str] | None
"""Of a flag that may be repeated."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """By default no key is needed, no web page may call, and connections are plain."""

    api_keys: tuple[bytes, ...] = field(default=(), repr=False)
    """Digests, as are `admin_keys`."""
    admin_keys: tuple[bytes, ...] = field(default=(), repr=False)
    sites: Sites = field(default_factory=Sites)
    tls: TlsFiles | None = None


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(b"instep-key:" + key).digest()


def read_access(
    *,
    api_key: Values = None,
    api_key_file: Values = None,
    admin_key: Values = None,
    admin_key_file: Values = None,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    tls_cert: str | None = None,
    tls_key: str | None = None,
) -> Access:
    """From the flags of these names. Each router reads the TLS files on its own machine."""
    api_keys = _read_all("api-key", api_key, api_key_file)
    admin_keys = _read_all("admin-key", admin_key, admin_key_file)
    if set(api_keys) & set(admin_keys):
        raise ConfigError(
            "An administration key is also an API key, so every holder of it could drain the "
            "cluster. Give --admin-key a key of its own."
        )
    if bool(tls_cert) != bool(tls_key):
        given, missing = ("cert", "key") if tls_cert else ("key", "cert")
        raise ConfigError(f"--tls-{given} is set without --tls-{missing}. Set both, or neither.")
    return Access(
        api_keys=tuple(key_digest(key.encode()) for key in api_keys),
        admin_keys=tuple(key_digest(key.encode()) for key in admin_keys),
        sites=Sites.read(allowed_hosts, allowed_origins),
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
