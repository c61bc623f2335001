"""Keeps contexts in a `ContextTable`, in this process or in one that routers share."""

from typing import Any, Protocol, cast

from instep_router.config import RouterConfig
from instep_router.contexts.store import Loss
from instep_router.contexts.table import WriteOutcome


class TableCall(Protocol):
    async def __call__(self, method: str, *arguments: object) -> Any:
        """Calls that method of a table, or raises `UnavailableError`."""


def own_table(table: object) -> TableCall:
    async def call(method: str, *arguments: object) -> Any:
        return getattr(table, method)(*arguments)

    return call


class TableBackend:
    def __init__(self, call: TableCall, config: RouterConfig) -> None:
        self.memory_limit = f"--context-memory, which is {config.context_memory} bytes"
        self._call = call
        self._idle = config.context_idle_timeout
        self._limits = (config.max_contexts, config.context_memory)

    async def take(self, name: str, owner: str, seconds: float) -> tuple[bool, bytes | None]:
        taken, data = await self._call("take", name, owner, seconds, self._idle)
        return taken, data

    async def renew(self, name: str, owner: str, seconds: float, unchanged: str = "") -> bool:
        return bool(await self._call("renew", name, owner, unchanged, seconds, self._idle))

    async def release(self, name: str, owner: str) -> None:
        await self._call("release", name, owner)

    async def load(self, name: str) -> bytes | None:
        return cast(bytes | None, await self._call("load", name, self._idle))

    async def save(self, name: str, owner: str, data: bytes) -> WriteOutcome:
        return cast(
            WriteOutcome, await self._call("save", name, owner, data, self._idle, *self._limits)
        )

    async def delete(self, name: str, owner: str) -> WriteOutcome:
        return cast(WriteOutcome, await self._call("delete", name, owner))

    async def recent_loss(self) -> Loss | None:
        age, restarted = await self._call("history")
        if age >= self._idle:
            return None
        if restarted:
            cause = f"the process that kept them died, and was replaced {age:.0f} s ago"
            return Loss(cause, certain=True)
        cause = f"the server or Ray's head restarted: this store began empty {age:.0f} s ago"
        return Loss(cause, certain=False)
