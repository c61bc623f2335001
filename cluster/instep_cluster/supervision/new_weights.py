"""Brings a fleet's workers to the weights that were ordered, in turn with other processes'."""

import asyncio
import contextlib
import logging
from typing import NoReturn

from ray.exceptions import RayError

from instep_cluster.actors.weights_order import Order, OrderBoard
from instep_cluster.supervision.fleet import Fleet
from instep_core.errors import InstepError

POLL_SECONDS = 0.5

logger = logging.getLogger(__name__)


async def adopt_last_order(fleet: Fleet, board: OrderBoard) -> None:
    """Gives a fleet that is about to start the weights that the others have."""
    while True:
        with contextlib.suppress(RayError):
            fleet.weights = (await board.read()).weights
            break
        await asyncio.sleep(POLL_SECONDS)
    if source := fleet.weights.source:
        logger.warning("Workers load %s, as `instep load-weights` last ordered.", source)


async def follow_orders(fleet: Fleet, board: OrderBoard, home: str) -> NoReturn:
    await fleet.until_started()
    given_up: Order | None = None
    while True:
        await asyncio.sleep(POLL_SECONDS)
        with contextlib.suppress(RayError):
            order = await board.read()
            if order == given_up or fleet.adopt(order.weights):
                continue
            async with board.turn(home) as mine:
                # The process before may have failed, and taken the order back.
                if mine and await board.read() == order and not await _step(fleet, board, order):
                    given_up = order


async def _step(fleet: Fleet, board: OrderBoard, order: Order) -> bool:
    """Replaces one worker, or orders the former weights again."""
    source = order.weights.source or "the first weights"
    try:
        await fleet.replace_one(order.weights)
    except InstepError as failure:
        logger.error("A worker could not load %s: %s", source, failure)
        if order.fallback and await board.read() == order:
            await board.write(Order(order.fallback, None, order.weights.id, str(failure)))
        return False
    return True
