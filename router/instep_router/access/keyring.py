"""A server's keys as digests, each with its name, weight and limits. They change while serving."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from instep_core.tenants import Tenant
from instep_router.access.rates import Rates


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(b"instep-key:" + key).digest()


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """What a key file says of a key. Keys of one name are one tenant, and have equal terms."""

    name: str = ""
    weight: float = 1.0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    min_priority: int | None = None

    def tenant(self, digest: bytes) -> Tenant:
        # No name has a `#`.
        return Tenant(self.name or f"#{digest.hex()[:16]}", self.weight)

    def priority(self, asked: int) -> int:
        return asked if self.min_priority is None else max(asked, self.min_priority)


@dataclass(frozen=True, slots=True, repr=False)
class Keys:
    """Each kind of key, by digest."""

    api: Mapping[bytes, Terms] = field(default_factory=dict)
    admin: Mapping[bytes, Terms] = field(default_factory=dict)


@dataclass(slots=True)
class Keyring:
    """The current keys, and what their tenants have spent. All models of a router share it."""

    keys: Keys = field(default_factory=Keys)
    _rates: dict[str, Rates] = field(default_factory=dict, compare=False, repr=False)

    def replace(self, keys: Keys) -> None:
        """A tenant that stays keeps what it has spent."""
        every = {**keys.api, **keys.admin}
        tenants = {terms.tenant(digest).id for digest, terms in every.items()}
        self.keys = keys
        self._rates = {id_: rates for id_, rates in self._rates.items() if id_ in tenants}

    def rates_of(self, tenant: Tenant, terms: Terms) -> Rates:
        rates = self._rates.get(tenant.id) or self._rates.setdefault(tenant.id, Rates())
        rates.requests.resize(terms.requests_per_minute)
        rates.tokens.resize(terms.tokens_per_minute)
        return rates
