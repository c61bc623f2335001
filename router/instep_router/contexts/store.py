"""Where contexts are kept, and the leases that let one router at a time write one."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from instep_core.errors import ConflictError, OverloadedError, UnavailableError
from instep_router.access.request_context import current_request
from instep_router.config import RouterConfig
from instep_router.contexts.table import WriteOutcome, digest

LEASE_SECONDS = 10.0
LARGE_BYTES = 100_000
"""Work on a larger context is kept off the event loop."""

_POLL_SECONDS = 0.02
_CLOSE_SECONDS = 2.0


def stored_name(name: str) -> str:
    """Each key has names of its own. No name has a slash, so none can pass for another key's."""
    owner = current_request().caller.owner
    return f"{owner}/{name}" if owner else name


def shown_name(stored: str) -> str:
    return stored.rpartition("/")[2]


class BusyError(ConflictError):
    """Another call holds the context."""

    @classmethod
    def of(cls, name: str) -> "BusyError":
        return cls(
            f"The context {shown_name(name)!r} is busy with another change, so this call changed "
            "nothing. Let that one end or cancel it, and read the context first."
        )


class LeaseLostError(ConflictError):
    """The context was changed or lost while this call held it."""


@dataclass(frozen=True, slots=True)
class Loss:
    """An event that may be why a context is missing."""

    cause: str
    certain: bool
    """Whether it is known to have taken every context with it."""


class StoreBackend(Protocol):
    """Storage for serialized contexts and their leases.

    Each call is atomic, may run twice, and raises `UnavailableError` if it gets no answer.

    Taking, renewing and loading count as uses, which put off the context's expiry.
    """

    memory_limit: str
    """What bounds the contexts' size, as an operator knows it."""

    async def take(self, name: str, owner: str, seconds: float) -> tuple[bool, bytes | None]:
        """Whether `owner` got the lease, and then the context."""

    async def renew(self, name: str, owner: str, seconds: float, unchanged: str = "") -> bool:
        """Also takes back a lease that ran out, if it is free and the context has this digest."""

    async def release(self, name: str, owner: str) -> None: ...

    async def load(self, name: str) -> bytes | None: ...

    async def save(self, name: str, owner: str, data: bytes) -> WriteOutcome:
        """Only growth is refused for lack of memory."""

    async def delete(self, name: str, owner: str) -> WriteOutcome: ...

    async def recent_loss(self) -> Loss | None:
        """Nothing older than the idle time, by which its contexts would have expired anyway."""


@dataclass(frozen=True, slots=True)
class _Lease:
    owner: str
    digest: str
    """Of the context as it was when the lease was taken."""


class Store:
    """Reads and writes contexts in a `StoreBackend`, under leases that it renews."""

    def __init__(self, backend: StoreBackend, config: RouterConfig) -> None:
        self._backend = backend
        self._config = config
        self._leases: dict[str, _Lease] = {}
        self._releases: set[asyncio.Task[None]] = set()
        self.load = backend.load
        self.recent_loss = backend.recent_loss

    @contextlib.asynccontextmanager
    async def lease(self, name: str, deadline: float) -> AsyncIterator[bytes | None]:
        """Yields the context and keeps other routers from writing it, or raises `BusyError` at the
        loop's `deadline`. One router holds or awaits at most one lease for each name.

        It is renewed while held, so it runs out soon after its router dies.
        """
        owner = secrets.token_hex(16)
        renewing = None
        try:
            while not (answer := await self._backend.take(name, owner, LEASE_SECONDS))[0]:
                await asyncio.sleep(_POLL_SECONDS)
                if asyncio.get_running_loop().time() >= deadline:
                    raise BusyError.of(name)
            renewing = asyncio.create_task(self._renew(name, owner))
            data = answer[1]
            large = len(data or b"") > LARGE_BYTES
            found = await asyncio.to_thread(digest, data) if large else digest(data)
            self._leases[name] = _Lease(owner, found)
            yield data
        finally:
            self._leases.pop(name, None)
            if renewing:
                renewing.cancel()
            # In a task, so that neither a cancellation nor a silent store can hold it up.
            release = asyncio.create_task(self._release(name, owner))
            self._releases.add(release)
            release.add_done_callback(self._releases.discard)

    async def save(self, name: str, data: bytes) -> None:
        """Needs the lease, as `delete` does. It happens whole or not at all."""
        await self._write(name, lambda owner: self._backend.save(name, owner, data))

    async def delete(self, name: str) -> None:
        await self._write(name, lambda owner: self._backend.delete(name, owner))

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._releases), _CLOSE_SECONDS)

    async def _write(self, name: str, write: Callable[[str], Awaitable[WriteOutcome]]) -> None:
        lease = self._leases[name]
        current_request().wrote = True
        outcome = await write(lease.owner)
        # A pause lets the lease run out, which does no harm if nobody wrote meanwhile.
        if outcome == "lease lost" and await self._backend.renew(
            name, lease.owner, LEASE_SECONDS, lease.digest
        ):
            outcome = await write(lease.owner)
        if outcome == "lease lost":
            raise LeaseLostError(
                f"This call lost its hold on the context {shown_name(name)!r}, and changed "
                "nothing. Read the context, and try again."
            )
        if outcome == "too many":
            raise OverloadedError(
                f"The server holds {self._config.max_contexts} contexts, which is the limit. "
                "Delete one, wait for one to expire, or raise --max-contexts."
            )
        if outcome == "no memory":
            raise OverloadedError(
                f"The context store has no room for more of {shown_name(name)!r}, so nothing "
                f"was changed. Delete or truncate a context, or raise {self._backend.memory_limit}."
            )

    async def _renew(self, name: str, owner: str) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            with contextlib.suppress(UnavailableError):
                await self._backend.renew(name, owner, LEASE_SECONDS)

    async def _release(self, name: str, owner: str) -> None:
        with contextlib.suppress(UnavailableError):  # Then the lease runs out by itself.
            await self._backend.release(name, owner)
