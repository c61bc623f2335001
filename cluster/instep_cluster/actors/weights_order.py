"""Which weights a model's workers should have. Routers write the order, and fleets follow it.

It is kept in Ray's head, so that a process that starts later finds it too.
"""

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass

import ray
from ray.exceptions import RaySystemError
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from instep_cluster.process.threads import in_background, off_loop

_NAMESPACE = b"instep-weights"


@dataclass(frozen=True, slots=True)
class Weights:
    """One loading of a checkpoint. The default is the model that the server started with."""

    id: str = ""
    """New for each order, since a folder may have been written again."""
    source: str = ""
    """Empty for that model's own files."""


@dataclass(frozen=True, slots=True)
class Order:
    weights: Weights = Weights()
    fallback: Weights | None = None
    """What to go back to if a worker cannot load `weights`."""
    failed: str = ""
    """The id of the weights that this order goes back from."""
    reason: str = ""


class OrderBoard:
    """The latest order for the workers of one scope. Calls wait while the head is away."""

    def __init__(self, scope: str) -> None:
        self._key = scope.encode()
        self._turn_name = f"weights-turn/{scope}"

    async def read(self) -> Order:
        stored = await off_loop(
            lambda: internal_kv._internal_kv_get(self._key, namespace=_NAMESPACE)
        )
        if stored is None:
            return Order()
        fields = json.loads(stored)
        fallback = fields["fallback"] and Weights(**fields["fallback"])
        return Order(Weights(**fields["weights"]), fallback, fields["failed"], fields["reason"])

    async def write(self, order: Order) -> None:
        text = json.dumps(asdict(order))
        await off_loop(lambda: internal_kv._internal_kv_put(self._key, text, namespace=_NAMESPACE))

    def clear(self) -> None:
        in_background(lambda: internal_kv._internal_kv_del(self._key, namespace=_NAMESPACE))

    @contextlib.asynccontextmanager
    async def turn(self, home: str) -> AsyncIterator[bool]:
        """Gives whether this process may replace a worker now. Only one at a time may.

        The lock is a named placement group: its name is unique, and it ends with its process.
        """

        def take() -> PlacementGroup | None:
            with contextlib.suppress(RaySystemError):  # The name is taken.
                lock: PlacementGroup = placement_group([{home: 1}], name=self._turn_name)
                return lock
            return None

        group = await off_loop(take)
        try:
            yield group is not None
        finally:
            if group:
                in_background(lambda: remove_placement_group(group))

    async def turn_taken(self) -> bool:
        # A lookup by name would see only this process's namespace.
        groups = (await off_loop(ray.util.placement_group_table)).values()
        return any(g["name"] == self._turn_name and g["state"] != "REMOVED" for g in groups)
