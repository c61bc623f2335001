"""A server's keys and certificate. It holds no secret, so it may travel between machines."""

import hashlib
from dataclasses import dataclass, field

from instep_core.errors import ConfigError
from instep_core.keys import read_keys
from instep_router.access.tls import TlsFiles


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """By default anybody may do anything, over plain connections."""

    api_keys: tuple[bytes, ...] = field(default=(), repr=False)
    """Digests, as are `admin_keys`."""
    admin_keys: tuple[bytes, ...] = field(default=(), repr=False)
    tls: TlsFiles | None = None


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(b"instep-key:" + key).digest()


def read_access(
    *,
    api_key: str | None = None,
    api_key_file: str | None = None,
    admin_key: str | None = None,
    admin_key_file: str | None = None,
    tls_cert: str | None = None,
    tls_key: str | None = None,
) -> Access:
    """From the flags of these names. Each router reads the TLS files on its own machine."""
    api_keys = read_keys("api-key", api_key, api_key_file)
    admin_keys = read_keys("admin-key", admin_key, admin_key_file)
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
        tls=TlsFiles.at(tls_cert, tls_key) if tls_cert and tls_key else None,
    )
