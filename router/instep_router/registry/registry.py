"""A router's copy of the registry, and its changes to it."""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import orjson

from instep_core.errors import InstepError, InvalidRequestError, OverloadedError, UnavailableError
from instep_core.runtime.timers import awake_timeout
from instep_router.access.request_context import current_request

logger = logging.getLogger(__name__)

POLL_SECONDS = 10.0
LEASE_SECONDS = 60.0
"""A launch whose routers have all been silent for this long has ended."""
KEEP_SECONDS = 3600.0
"""How long a registry outlasts its last router."""
PATIENCE_SECONDS = 5.0
"""The longest that a request waits for the store, before it goes by this router's copy."""
CHUNK_BYTES = 4 * 2**20

_MAX_WRITES = 64

Table = Callable[..., Awaitable[Any]]
"""Calls the named method of a `RegistryTable`, or raises `UnavailableError`."""


class Section(NamedTuple):
    """One feature's part of the document."""

    value: dict[str, Any]
    """JSON. Read it, and change only a copy."""
    blobs: Mapping[str, int]
    """The size of each blob that it names. A blob is freed when no section names it."""


class BlobGoneError(UnavailableError):
    """The blob was freed while it was being read or written."""


class Registry:
    """The document that a model's routers share, in named sections.

    A change is a compare-and-swap of the whole. A request that calls `refresh` sees every change
    that was made before it arrived, by whichever router. Until `kept_in`, the document is empty.
    """

    def __init__(self, launch: str) -> None:
        self.launch = launch
        self.launches: frozenset[str] = frozenset()
        """Those with a live router, as of the last read."""
        self.on_change: list[Callable[[], None]] = []
        self.on_loss: list[Callable[[], None]] = []
        """Called when the store has lost the document, while this router still has its copy."""
        self.after_poll: list[Callable[[], Awaitable[None]]] = []
        self._table: Table | None = None
        self._version = ""
        """An id that stays until the store loses its data, a colon, and an id of the write."""
        self._lost = asyncio.Event()
        self._sections: dict[str, Section] = {}
        self._turn = asyncio.Lock()
        self._read_began = -math.inf
        self._away = False

    def __getitem__(self, name: str) -> Section:
        return self._sections.get(name) or Section({}, {})

    @contextlib.asynccontextmanager
    async def kept_in(self, table: Table) -> AsyncIterator[None]:
        """Polls the table, which renews this launch's lease and tells an idle router of changes."""
        self._table = table
        polling = asyncio.create_task(self._poll())
        try:
            yield
        finally:
            polling.cancel()
            await asyncio.gather(polling, return_exceptions=True)

    async def refresh(self) -> None:
        """Raises nothing. Once the store has failed, requests leave it to the poll to try again."""
        arrived = current_request().began
        if self._table is None or self._away or self._read_began >= arrived:
            return
        try:
            async with awake_timeout(PATIENCE_SECONDS), self._turn:
                # The requests that queued behind one read share the next.
                if not self._away and self._read_began < arrived:
                    await self._read()
        except TimeoutError:
            self._note_outage(f"It did not answer for {PATIENCE_SECONDS:g} s.")
        except UnavailableError:
            pass

    async def read(self) -> None:
        async with self._turn:
            await self._read()

    async def update(self, name: str, change: Callable[[Section], Section]) -> None:
        """Calls `change` again if another router wrote first. It may raise to refuse."""
        async with self._turn:
            for _ in range(_MAX_WRITES):
                await self._read()
                if (new := change(self[name])) == self[name]:
                    return
                if await self._write(self._sections | {name: new}):
                    return
        raise OverloadedError("Other routers keep changing the registry. Try again shortly.")

    @contextlib.asynccontextmanager
    async def uploaded(self, blob: str, data: memoryview, max_bytes: int) -> AsyncIterator[None]:
        """Stores a blob for the `update` inside the block. It is dropped unless that names it."""
        try:
            for number, start in enumerate(range(0, len(data), CHUNK_BYTES)):
                chunk = bytes(data[start : start + CHUNK_BYTES])
                if not await self._call("put", blob, number, chunk, max_bytes):
                    raise InvalidRequestError(
                        f"The store has no room for {len(data)} more bytes: it has reached "
                        f"--lora-store-size, which is {max_bytes} bytes, or its disk or Redis is "
                        "full. Unload an adapter, or make more room."
                    )
            yield
        except InstepError as error:
            if not isinstance(error, UnavailableError):
                await self._call("abandon", blob)
            raise

    async def download(self, blob: str, size: int) -> AsyncIterator[bytes]:
        for number in range(math.ceil(size / CHUNK_BYTES)):
            if (chunk := await self._call("get", blob, number)) is None:
                raise BlobGoneError("The adapter was replaced while it was read. Try again.")
            yield chunk

    async def _read(self) -> None:
        began = time.monotonic()
        version, document, launches = await self._call(
            "read", self._version, self.launch, LEASE_SECONDS, KEEP_SECONDS
        )
        self._read_began, self._away, self.launches = began, False, frozenset(launches)
        if version != self._version:
            if self._version and _epoch(version) != _epoch(self._version):
                for notify in self.on_loss:
                    notify()
                self._lost.set()
            sections = orjson.loads(document or b"{}")
            self._adopt(version, {name: Section(*parts) for name, parts in sections.items()})

    async def _write(self, sections: dict[str, Section]) -> bool:
        """Returns False if another router wrote first."""
        sections = {name: section for name, section in sections.items() if section.value}
        old, new = _blobs(self._sections), _blobs(sections)
        added = [(blob, size) for blob, size in new.items() if blob not in old]
        removed = [blob for blob in old if blob not in new]
        version = f"{_epoch(self._version) or uuid.uuid4().hex}:{uuid.uuid4().hex}"
        document = orjson.dumps(sections, default=tuple) if sections else b""
        outcome = await self._call(
            "write", self._version, version, document, added, removed, KEEP_SECONDS
        )
        if outcome == "incomplete":
            raise BlobGoneError("The store dropped the upload before it was used. Try again.")
        if outcome == "written":
            self._adopt(version, sections)
        return bool(outcome == "written")

    def _adopt(self, version: str, sections: dict[str, Section]) -> None:
        self._version, self._sections = version, sections
        for notify in self.on_change:
            notify()

    async def _poll(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._lost.wait()
            self._lost.clear()
            try:
                await self.read()
                for tend in self.after_poll:
                    await tend()
            except (UnavailableError, OverloadedError):
                pass  # The next poll tries again.
            except Exception:
                logger.exception("A poll of the registry failed")

    async def _call(self, method: str, *arguments: object) -> Any:
        assert self._table, "The registry is not open."
        await asyncio.sleep(0)  # A table in this process never yields, and a blob is many calls.
        try:
            return await self._table(method, *arguments)
        except UnavailableError as error:
            self._note_outage(str(error))
            raise UnavailableError(
                "The store that the routers share is out of reach. Try again shortly."
            ) from None

    def _note_outage(self, cause: str) -> None:
        if self._sections and not self._away:
            logger.warning("Adapters stay as they are until the shared store answers. %s", cause)
        self._away = True


def _epoch(version: str) -> str:
    return version.partition(":")[0]


def _blobs(sections: Mapping[str, Section]) -> dict[str, int]:
    return {blob: size for section in sections.values() for blob, size in section.blobs.items()}
