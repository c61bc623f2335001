"""Authentication and authorization, the same for every frontend."""

import hmac
from collections.abc import Collection, Mapping

from instep_core.errors import AuthenticationError, InstepError, PermissionDeniedError, quote
from instep_router.access.config import Access
from instep_router.access.keyring import key_digest
from instep_router.access.request_context import Caller, current_request
from instep_router.access.sites import Authority, is_loopback

_HOW = "Send one as 'Authorization: Bearer KEY'. instep's own clients read INSTEP_API_KEY."
# Beginnings of the names of headers by which a proxy says that it passes a request on.
_FORWARDING = (
    "forwarded",
    "via",
    "x-forwarded",
    "x-original-",
    "x-real-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "x-envoy-",
    "true-client-ip",
    "cf-connecting-ip",
)


def check_host(access: Access, host: str | None, own_names: Collection[str]) -> None:
    """Stops DNS rebinding. API keys stop it too, so with them only a list that was given counts."""
    if host is None or (access.api_keys and not access.sites.hosts):
        return
    authority = Authority.parse(host)
    name = authority.host if authority else host
    if not (authority and (access.sites.allows_host(name) or name in own_names)):
        raise PermissionDeniedError(
            f"This server does not answer to the host name {quote(name)}. Call it at localhost or "
            "an IP address, or list the name in --allowed-hosts."
        )


def check_origin(access: Access, headers: Mapping[str, str]) -> None:
    """A browser sends a simple POST with no preflight, so withholding CORS would not stop it."""
    origin, sites = headers.get("origin"), access.sites
    if origin is None or sites.allows_origin(origin):
        return
    if not sites.is_own_origin(origin, headers.get("host", "")):
        raise PermissionDeniedError(
            f"Web pages of the origin {quote(origin)} may not call this server. To let them, list "
            "the origin in --allowed-origins."
        )


def is_local(access: Access, peer: str, host: str, headers: Mapping[str, str]) -> bool:
    """Whether the request began on this machine. `peer` is the connection's other address.

    A proxy on this machine connects from loopback too, and shows itself by `Host` or by a header.
    """
    authority, origin, sites = Authority.parse(host), headers.get("origin"), access.sites
    return (
        is_loopback(peer)
        and authority is not None
        and is_loopback(authority.host)
        and not any(name.startswith(_FORWARDING) for name in headers)
        and (origin is None or sites.names_origin(origin) or sites.is_own_origin(origin, host))
    )


def identify(access: Access, authorization: str | None, *, local: bool = False) -> Caller:
    """Refuses a caller without a known key, if the server has API keys."""
    scheme, _, key = (authorization or "").strip().partition(" ")
    digest = key_digest(key.strip().encode(errors="replace") if scheme.lower() == "bearer" else b"")
    admin = _among(digest, access.admin_keys)
    if not access.api_keys:
        return Caller(admin=admin if access.admin_keys else local)
    if _among(digest, access.api_keys) or admin:
        terms = (access.admin_keys if admin else access.api_keys)[digest]
        tenant = terms.tenant(digest)
        rates = access.keyring.rates_of(tenant, terms)
        return Caller(digest.hex()[:32], admin, terms, tenant, rates)
    if authorization is None:
        raise AuthenticationError(f"This server needs an API key, and the request has none. {_HOW}")
    raise AuthenticationError(f"The request's API key is not one of this server's. {_HOW}")


def require_admin(access: Access) -> None:
    if current_request().caller.admin:
        return
    if not access.admin_keys and not access.api_keys:
        raise PermissionDeniedError(
            "This server has no keys, so only its own machine may administer it: at localhost or "
            "127.0.0.1, not through a proxy, and from a web page only if --allowed-origins names "
            "it. For other callers, start it with --admin-key or --admin-key-file."
        )
    if not access.admin_keys:
        raise PermissionDeniedError(
            "Administration is off, because this server has API keys and no administration key. "
            "Start it with --admin-key or --admin-key-file."
        )
    raise PermissionDeniedError(
        "This call needs the server's administration key. Send it as 'Authorization: Bearer KEY'. "
        "instep's own clients read INSTEP_ADMIN_KEY."
    )


def require_caller(access: Access, caller: Caller) -> None:
    """Work that has lost its caller must not run in a cache that no key owns."""
    if access.api_keys and not caller.owner:
        raise InstepError("This server has API keys, and the request has no known caller.")


def _among(digest: bytes, known: Collection[bytes]) -> bool:
    """Takes the same time whichever key matches, and however much of one."""
    return sum(hmac.compare_digest(digest, one) for one in known) > 0
