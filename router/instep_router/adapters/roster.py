"""The adapters' section of the registry: which content each name stands for."""

from collections.abc import Collection
from typing import Any, NamedTuple

from instep_core.errors import InvalidRequestError, NotFoundError, quote
from instep_router.config import MAX_ADAPTERS
from instep_router.registry.registry import Section

SECTION = "adapters"


class Adapter(NamedTuple):
    name: str
    digest: str
    size: int
    created: float
    declared: bool
    """Whether it came from `--lora`, and so goes when no router has that flag any more."""


class Roster:
    """A value: every change returns a new `Section`, and leaves this one as it is.

    Beside the adapters, it notes the digest that each launch of a server found for each `--lora`.
    So a router that replaces another undoes no load or unload, and a changed flag takes effect.
    """

    def __init__(self, section: Section, beside: Collection[Adapter] = ()) -> None:
        self._rows: dict[str, list[Any]] = section.value.get("adapters", {})
        if beside:
            self._rows = {adapter.name: list(adapter[1:]) for adapter in beside} | self._rows
        self._launches: dict[str, dict[str, str]] = section.value.get("launches", {})

    def get(self, name: str) -> Adapter | None:
        row = self._rows.get(name)
        return Adapter(name, *row) if row else None

    def all(self) -> list[Adapter]:
        return [Adapter(name, *row) for name, row in self._rows.items()]

    def declared_by(self, launch: str) -> dict[str, str]:
        return self._launches.get(launch, {})

    def is_news(self, flag: Adapter) -> bool:
        """Whether a `--lora` takes effect. One that another launch has too undoes no later call."""
        if (old := self.get(flag.name)) and old.declared:
            return old.digest != flag.digest
        return not any(found.get(flag.name) == flag.digest for found in self._launches.values())

    def has_ended(self, live_launches: Collection[str]) -> bool:
        return any(launch not in live_launches for launch in self._launches)

    def check_room(self, name: str) -> None:
        if name not in self._rows and len(self._rows) >= MAX_ADAPTERS:
            raise InvalidRequestError(
                f"{MAX_ADAPTERS} adapters are loaded, which is the limit. Unload one first."
            )

    def check_free(self, name: str, digest: str) -> None:
        """The same content passes, so that a load may be sent twice."""
        if (old := self.get(name)) and old.digest != digest:
            raise InvalidRequestError(
                f"The adapter {name!r} is loaded already, with other weights. To replace them, set "
                "load_inplace.",
                "lora_name",
            )

    def loading(self, adapter: Adapter, *, in_place: bool) -> Section:
        self.check_room(adapter.name)
        if not in_place:
            self.check_free(adapter.name, adapter.digest)
        return _section(self._rows | {adapter.name: list(adapter[1:])}, self._launches)

    def unloading(self, name: str) -> Section:
        if name not in self._rows:
            raise NotFoundError(
                f"There is no adapter {quote(name)}. /v1/models lists them.", "lora_name"
            )
        return _section({k: row for k, row in self._rows.items() if k != name}, self._launches)

    def declaring(self, adapter: Adapter, launch: str) -> Section:
        rows, own = self._rows, self._launches.get(launch, {})
        if adapter.name not in own and self.is_news(adapter):
            self.check_room(adapter.name)
            rows = rows | {adapter.name: list(adapter[1:])}
        return _section(rows, self._launches | {launch: {adapter.name: adapter.digest} | own})

    def remembering(self, launch: str, flags: dict[str, str]) -> Section:
        return _section(self._rows, self._launches | {launch: flags | self.declared_by(launch)})

    def forgetting_ended(self, live_launches: Collection[str]) -> Section:
        launches = {k: dict(found) for k, found in self._launches.items() if k in live_launches}
        rows = dict(self._rows)
        for adapter in self.all():
            claims = [found for found in launches.values() if adapter.name in found]
            if adapter.declared and all(found[adapter.name] != adapter.digest for found in claims):
                # After a rollback, the launches that are left declare their own weights again.
                for found in claims:
                    del found[adapter.name]
                if not claims:
                    del rows[adapter.name]
        return _section(rows, launches)


def _section(rows: dict[str, list[Any]], launches: dict[str, dict[str, str]]) -> Section:
    value = {"adapters": rows, "launches": launches} if rows or launches else {}
    return Section(value, {digest: size for digest, size, *_ in rows.values()})
