"""A router's side of a change of weights: it gives the order, and watches its workers follow."""

import asyncio
import secrets
from typing import TYPE_CHECKING

from ray.exceptions import RayError

from instep_cluster.actors.weights_order import Order, OrderBoard, Weights
from instep_core.errors import ConflictError, UnavailableError
from instep_core.runtime.timers import awake_timeout

if TYPE_CHECKING:
    from instep_router.router import Router

POLL_SECONDS = 0.2


async def change_weights(router: "Router", board: OrderBoard, source: str) -> None:
    """Returns once no worker has other weights. The change goes on if this is cancelled."""
    from instep_router.new_weights import load_failed

    new = Weights(secrets.token_hex(8), source)
    try:
        async with awake_timeout(router.config.stall_timeout):
            last = await board.read()
            # If the last change was cut short, its weights are not known to load.
            unfinished = last.fallback is not None and last.fallback.id in _loaded(router)
            await board.write(Order(new, last.fallback if unfinished else last.weights))
    except (RayError, TimeoutError):
        raise UnavailableError("The cluster's head does not answer. Try again.") from None
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            # In this order: a process that fails takes the order back before it ends its turn.
            done = _loaded(router) == {new.id} and not await board.turn_taken()
            order = await board.read()
        except RayError:
            continue
        if order.failed == new.id:
            raise load_failed(order.reason)
        if order.weights != new:
            raise ConflictError(
                "A later call has ordered other weights, which the workers now get."
            )
        if done and router.pool.ready():
            return


def _loaded(router: "Router") -> set[str | None]:
    """The ids of the workers' weights, with None for a worker that is starting."""
    return {status.info.weights if status.info else None for status in router.pool.statuses()}
