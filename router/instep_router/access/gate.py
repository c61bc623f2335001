"""Tells callers apart by their keys, the same for every front."""

import hashlib
import hmac

from instep_core.errors import AuthenticationError, PermissionDeniedError
from instep_router.access.config import Access, key_digest
from instep_router.exchange import Caller, current_exchange
from instep_router.options import check_salt

_HOW = "Send one as 'Authorization: Bearer KEY'. instep's own clients read INSTEP_API_KEY."


def identify(access: Access, authorization: str | None) -> Caller:
    """Refuses a caller without a known key, if the server has API keys."""
    scheme, _, key = (authorization or "").strip().partition(" ")
    digest = key_digest(key.strip().encode(errors="replace") if scheme.lower() == "bearer" else b"")
    admin = _among(digest, access.admin_keys)
    if not access.api_keys:
        return Caller(admin=admin or not access.admin_keys)
    if _among(digest, access.api_keys) or admin:
        return Caller(digest.hex()[:32], admin)
    if authorization is None:
        raise AuthenticationError(f"This server needs an API key, and the request has none. {_HOW}")
    raise AuthenticationError(f"The request's API key is not one of this server's. {_HOW}")


def require_admin(access: Access) -> None:
    if current_exchange().caller.admin:
        return
    if not access.admin_keys:
        raise PermissionDeniedError(
            "Administration is off, because this server has API keys and no administration key. "
            "Start it with --admin-key or --admin-key-file."
        )
    raise PermissionDeniedError(
        "This call needs the server's administration key. Send it as 'Authorization: Bearer KEY'. "
        "instep's own clients read INSTEP_ADMIN_KEY."
    )


def private_salt(cache_salt: str) -> str:
    """Keeps each key's cached prefixes apart, since a hit tells that a prompt was sent before."""
    check_salt(cache_salt)
    owner = current_exchange().caller.owner
    return hashlib.sha256(f"{owner}:{cache_salt}".encode()).hexdigest() if owner else cache_salt


def _among(digest: bytes, known: tuple[bytes, ...]) -> bool:
    """Takes the same time whichever key matches, and however much of one."""
    return sum(hmac.compare_digest(digest, one) for one in known) > 0
