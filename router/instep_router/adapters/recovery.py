"""Puts adapters back into a store that has lost them, from the copies that this router has."""

import asyncio
import logging
from collections import deque
from functools import partial

from instep_core.errors import InvalidRequestError
from instep_router.adapters.roster import SECTION, Adapter, Roster
from instep_router.adapters.snapshots import Snapshots
from instep_router.config import MAX_ADAPTERS
from instep_router.registry.registry import Registry, Section

logger = logging.getLogger(__name__)


class Recovery:
    """Every router restores what it can. Of two weights for one name, the later load wins.

    One that had not heard of an unload puts that adapter back. So the router that took the call
    remembers it, and removes it again.
    """

    def __init__(self, registry: Registry, snapshots: Snapshots, max_bytes: int) -> None:
        self.pending: dict[str, Adapter] = {}
        """Not back in the store yet, and served meanwhile."""
        self._registry = registry
        self._snapshots = snapshots
        self._max_bytes = max_bytes
        self._flags: dict[str, str] = {}
        self._unloaded: deque[Adapter] = deque(maxlen=MAX_ADAPTERS)
        self._turn = asyncio.Lock()
        registry.on_loss.append(self._note_loss)

    async def unload(self, name: str) -> None:
        await self.restore()
        found: list[Adapter] = []

        def unloading(old: Section) -> Section:
            found[:] = filter(None, [Roster(old).get(name)])
            return Roster(old).unloading(name)

        await self._registry.update(SECTION, unloading)
        self._unloaded += found

    async def restore(self) -> None:
        """Raises `UnavailableError` if the store is away again. A later call goes on."""
        registry = self._registry
        async with self._turn:
            if flags := self._flags:
                await registry.update(
                    SECTION, lambda old: Roster(old).remembering(registry.launch, flags)
                )
                self._flags = {}
            for name, adapter in list(self.pending.items()):
                data = self._snapshots[adapter.digest].data
                try:
                    async with registry.uploaded(adapter.digest, data, self._max_bytes):
                        await registry.update(SECTION, partial(_restoring, adapter))
                except InvalidRequestError as error:
                    logger.error("The adapter %r is lost. %s", name, error)
                del self.pending[name]
                self._snapshots.release(adapter.digest)
            roster = Roster(registry[SECTION])
            for adapter in [each for each in self._unloaded if roster.get(each.name) == each]:
                await registry.update(SECTION, partial(_removing, adapter))

    def _note_loss(self) -> None:
        lost = Roster(self._registry[SECTION])
        self._flags |= lost.declared_by(self._registry.launch)
        missing = 0
        for adapter in lost.all():
            if adapter.digest not in self._snapshots:
                missing += 1
                if adapter.declared:  # Its source is read again.
                    self._flags.pop(adapter.name, None)
            elif adapter.name not in self.pending:
                self._snapshots.retain(adapter.digest)
                self.pending[adapter.name] = adapter
        if self.pending or missing:
            logger.warning(
                "The shared store has lost its adapters. This router puts %d back, and has no copy "
                "of %d. Load again any that /v1/models still lacks in a minute.",
                len(self.pending),
                missing,
            )


def _removing(adapter: Adapter, old: Section) -> Section:
    """A later load of the same weights has another time, and stays."""
    roster = Roster(old)
    return roster.unloading(adapter.name) if roster.get(adapter.name) == adapter else old


def _restoring(adapter: Adapter, old: Section) -> Section:
    roster = Roster(old)
    newer = (other := roster.get(adapter.name)) and other.created >= adapter.created
    return old if newer else roster.loading(adapter, in_place=True)
