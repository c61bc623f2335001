"""Puts a new worker in an old one's place, with as little capacity lost as there is room for."""

import asyncio
import logging
from collections.abc import Callable

from instep_cluster.actors.weights_order import Weights
from instep_cluster.actors.worker_actor import Drain
from instep_cluster.supervision.slot import Slot

# Streams cannot move to other weights, so their worker waits for them.
FINISH_SECONDS = 3600.0

logger = logging.getLogger(__name__)


class Succession:
    """Replaces a fleet's workers, one at a time."""

    def __init__(
        self, open_slot: Callable[[Slot], object], fits_beside: Callable[[Slot], bool]
    ) -> None:
        self.turn = asyncio.Lock()
        """Held while a slot and its successor both exist, so that the fleet's count is unclear."""
        self._open = open_slot
        self._fits_beside = fits_beside
        self._no_room_for: Weights | None = None
        """So that one change of weights waits for room only once."""

    async def replace(self, old: Slot, weights: Weights) -> None:
        """Returns once `old` has left. Raises InstepError if its successor cannot load.

        The place then still has a worker with the old weights, or one is starting.
        """
        async with self.turn:
            if old.leaving.is_set():
                return
            old.has_successor = True
            same = weights == old.weights
            drain = Drain(None if same else FINISH_SECONDS, replaced=True)
            new = None
            if old.loaded and weights != self._no_room_for and self._fits_beside(old):
                new = await self._try(old.like(weights), optional=True)
                if new.refusal and not same:
                    self._no_room_for = weights
            if new is None or new.refusal:
                logger.info("There is no room for a second worker, so the old one drains first.")
                old.leave(drain)
                new = await self._try(old.like(weights), after=old)
            if new.failure:
                old.has_successor = False
                if old.leaving.is_set():
                    again = old.like()
                    again.after = old
                    self._open(again)
                raise new.failure
            old.leave(drain)
        await asyncio.wait([old.task])

    async def _try(self, slot: Slot, *, optional: bool = False, after: Slot | None = None) -> Slot:
        slot.on_trial, slot.optional, slot.after = True, optional, after
        self._open(slot)
        await slot.settled.wait()
        return slot
