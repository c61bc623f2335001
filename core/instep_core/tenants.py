"""Tenants: those among whom a server divides its queue, its cache and its steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Tenant:
    """The API keys of one name, or one key that has none. It never changes an answer."""

    id: str = ""
    """Empty on a server that asks for no key, whose callers are all one tenant."""
    weight: float = 1.0


class Holding(NamedTuple):
    """What one tenant has in a queue."""

    tenant: Tenant
    jobs: int = 0
    charge: int = 0
    image_bytes: int = 0


class Holdings:
    """A queue's contents by tenant. One that holds nothing has no entry."""

    def __init__(self) -> None:
        self._held: dict[str, Holding] = {}

    def __iter__(self) -> Iterator[Holding]:
        return iter(self._held.values())

    def of(self, tenant: Tenant) -> Holding:
        return self._held.get(tenant.id) or Holding(tenant)

    def add(self, tenant: Tenant, jobs: int = 0, charge: int = 0, image_bytes: int = 0) -> None:
        """Negative amounts give back. The newest job's weight counts, since weights can change."""
        old = self.of(tenant)
        amounts = old.jobs + jobs, old.charge + charge, old.image_bytes + image_bytes
        if any(amounts):
            self._held[tenant.id] = Holding(tenant if jobs > 0 else old.tenant, *amounts)
        else:
            self._held.pop(tenant.id, None)
