"""Room for one worker: a placement group with a bundle for each rank."""

import contextlib
import threading
from collections.abc import Mapping

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from instep_cluster.config import ClusterConfig, NoRoomError
from instep_cluster.process.threads import off_loop
from instep_core.runtime.timers import awake_timeout

# How long a release waits for an unreachable head. The call itself goes on in the background.
RELEASE_SECONDS = 5.0


def rank_bundle(config: ClusterConfig, home: str) -> dict[str, float]:
    slot = {home: 1.0} if config.workers_are_local else {"CPU": 1.0}
    return slot | ({"GPU": 1.0} if config.engine.device == "cuda" else {})


class Placement:
    """A Ray placement group that reserves the CPUs or GPUs of one worker."""

    group: PlacementGroup

    def __init__(self, bundle: dict[str, float], ranks: int) -> None:
        self.bundle = bundle
        self.node = ""
        """The id of rank 0's node, once placed."""
        self._ranks = ranks
        # A release may be asked for while the group is still being made.
        self._lock = threading.Lock()
        self._made = self._released = False

    async def claim(self, seconds: float) -> None:
        await off_loop(self._make)
        try:
            # Ray would wait for ever, without a word.
            async with awake_timeout(seconds):
                await self.group.ready()
        except TimeoutError:
            free, total = await off_loop(
                lambda: (ray.available_resources(), ray.cluster_resources())
            )
            needed = {name: self._ranks * amount for name, amount in self.bundle.items()}
            raise NoRoomError(describe_shortage(needed, free, total, seconds)) from None
        table = await off_loop(lambda: ray.util.placement_group_table(self.group))
        self.node = table["bundles_to_node_id"][0]

    async def release(self) -> None:
        """Ray ends the group's actors with it."""
        with contextlib.suppress(TimeoutError, RayError):
            async with awake_timeout(RELEASE_SECONDS):
                await off_loop(self._remove)

    def _make(self) -> None:
        with self._lock:
            if not self._released:
                # Ranks exchange data in every layer, so they share a machine where they can.
                self.group = placement_group([self.bundle] * self._ranks, strategy="PACK")
                self._made = True

    def _remove(self) -> None:
        with self._lock:
            self._released = True
            if self._made:
                remove_placement_group(self.group)


def describe_shortage(
    needed: Mapping[str, float],
    free: Mapping[str, float],
    total: Mapping[str, float],
    seconds: float,
) -> str:
    lacks = [
        f"it needs {amount:g} {name}, and {free.get(name, 0):g} of the cluster's "
        f"{total.get(name, 0):g} are free"
        for name, amount in needed.items()
        if free.get(name, 0) < amount
    ]
    cause = "; ".join(lacks) or "no node with room has answered, or has both a CPU and a GPU free"
    return (
        f"A worker found no room within {seconds:g} s: {cause}. Add a machine with `instep node`, "
        "ask for fewer workers or ranks, or raise --placement-timeout."
    )
