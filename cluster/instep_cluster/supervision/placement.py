"""Room for one worker: a placement group, and each rank's place in it."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from instep_cluster.config import GROUP_PREFIX, ClusterConfig, NoRoomError, group_resource
from instep_cluster.process.threads import off_loop
from instep_core.config import EngineConfig
from instep_core.runtime.timers import awake_timeout

# How long a release waits for an unreachable head. The call itself goes on in the background.
RELEASE_SECONDS = 5.0

Resources = Mapping[str, float]

logger = logging.getLogger(__name__)


def rank_resources(config: ClusterConfig, home: str) -> dict[str, float]:
    slot = {home: 1.0} if config.workers_are_local else {"CPU": 1.0}
    if config.node_group:
        slot[group_resource(config.node_group)] = 1.0
    return slot | ({"GPU": 1.0} if config.engine.device == "cuda" else {})


class Placement:
    """A Ray placement group that reserves the CPUs or GPUs of one worker."""

    group: PlacementGroup

    def __init__(self, rank_resources: Resources, engine: EngineConfig) -> None:
        self.rank_resources = rank_resources
        self.bundles: list[int] = []
        """Each rank's bundle, once placed."""
        self.node = ""
        """The id of rank 0's node, once placed."""
        self._ranks, self._tensor_parallel = engine.ranks, engine.tensor_parallel
        # Ray never splits a bundle, so on GPUs one holds a whole tensor group. CPUs may spread.
        self._bundle_ranks = engine.tensor_parallel if "GPU" in rank_resources else 1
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
            shortage = await off_loop(self._shortage)
            raise NoRoomError(f"A worker found no room within {seconds:g} s: {shortage}") from None
        table = await off_loop(lambda: ray.util.placement_group_table(self.group))
        nodes = table["bundles_to_node_id"]
        places = [(bundle, nodes[bundle]) for bundle in sorted(nodes)] * self._bundle_ranks
        self.bundles = bundles_by_rank(sorted(places), self._tensor_parallel)
        self.node = nodes[self.bundles[0]]
        last = self.bundles[-self._tensor_parallel :]
        if len({nodes[bundle] for bundle in last}) > 1:
            logger.warning(
                "No node had room for a stage's %d tensor-parallel ranks, so they cross the "
                "network in every layer. --pipeline-parallel suits several machines better.",
                self._tensor_parallel,
            )

    async def release(self) -> None:
        """Ray ends the group's actors with it."""
        with contextlib.suppress(TimeoutError, RayError):
            async with awake_timeout(RELEASE_SECONDS):
                await off_loop(self._remove)

    def _make(self) -> None:
        with self._lock:
            if not self._released:
                bundles = [self._needs(self._bundle_ranks)] * (self._ranks // self._bundle_ranks)
                self.group = placement_group(bundles, strategy="PACK")
                self._made = True

    def _remove(self) -> None:
        with self._lock:
            self._released = True
            if self._made:
                remove_placement_group(self.group)

    def _needs(self, ranks: int) -> dict[str, float]:
        return {name: ranks * amount for name, amount in self.rank_resources.items()}

    def _shortage(self) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        lacks = [
            f"it needs {amount:g} {_shown(name)}, and {free.get(name, 0):g} of the cluster's "
            f"{total.get(name, 0):g} are free"
            for name, amount in self._needs(self._ranks).items()
            if free.get(name, 0) < amount
        ]
        if not lacks and self._bundle_ranks > 1:
            return self._shortage_on_one_node()
        cause = "; ".join(lacks)
        cause = cause or "no node with room has answered, or has both a CPU and a GPU free"
        return (
            f"{cause}. Add a machine with `instep node`, ask for fewer workers or ranks, or raise "
            "--placement-timeout."
        )

    def _shortage_on_one_node(self) -> str:
        """The cluster has enough that is free, but not side by side."""
        size, needs = self._bundle_ranks, self.rank_resources.items()
        rooms = [
            int(min(node["Resources"].get(name, 0) // amount for name, amount in needs))
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"]
        ]

        def fits(group: int) -> bool:
            return sum(room // group * group for room in rooms) >= self._ranks

        need = f"each stage's {size} tensor-parallel ranks need {size} GPUs and CPUs on one node"
        if fits(size):
            return (
                f"{need}, and too few nodes have that many free. Add a machine with `instep node`, "
                "ask for fewer workers, or raise --placement-timeout."
            )
        smaller = (group for group in range(size, 0, -1) if self._ranks % group == 0)
        group = next(filter(fits, smaller), 1)
        sizes = ", ".join(str(room) for room in sorted(rooms, reverse=True) if room) or "none"
        return (
            f"{need}, and the nodes have {sizes}. Use --tensor-parallel {group} "
            f"--pipeline-parallel {self._ranks // group}, or add a larger machine."
        )


def _shown(resource: str) -> str:
    return "of its --node-group's CPUs" if resource.startswith(GROUP_PREFIX) else resource


def bundles_by_rank(places: Sequence[tuple[int, str]], tensor_parallel: int) -> list[int]:
    """Orders places, each a bundle and its node, so that tensor groups share nodes if they can.

    Ray numbers bundles with no regard to their nodes. Groups that must span nodes come last.
    """
    by_node: defaultdict[str, list[int]] = defaultdict(list)
    for bundle, node in places:
        by_node[node].append(bundle)
    together: list[int] = []
    left_over: list[int] = []
    for bundles in by_node.values():
        whole = len(bundles) - len(bundles) % tensor_parallel
        together += bundles[:whole]
        left_over += bundles[whole:]
    return together + left_over
