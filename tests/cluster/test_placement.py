"""Where a worker's ranks go, on a Ray of two nodes that each declare three GPUs."""

import json
import subprocess
import sys

import pytest

from instep_cluster.supervision.placement import bundles_by_rank
from tests.support.server import environment, launch
from tests.support.shared_ray import shared_ray

# Starts each layout's real actors as the supervisor does, and asks them where they are.
_PLACE = """
import asyncio, json, sys, ray
from instep_cluster.config import ClusterConfig, NoRoomError
from instep_cluster.supervision.replica import Replica
from instep_core.config import EngineConfig
from instep_router.config import RouterConfig

def whereabouts(_):
    return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()

async def place(device, tensor, pipeline, seconds=60, spawn=False):
    engine = EngineConfig(
        model="", device=device, tensor_parallel=tensor, pipeline_parallel=pipeline
    )
    config = ClusterConfig(engine=engine, router=RouterConfig(model=""), ray_address=sys.argv[1])
    replica = Replica(f"{device}-{tensor}x{pipeline}", config, "")
    placement = replica.placement
    try:
        await placement.claim(seconds)
        if spawn:
            actors = list(map(replica.spawn_rank, range(engine.ranks)))
            return [await actor.__ray_call__.remote(whereabouts) for actor in actors]
        nodes = ray.util.placement_group_table(placement.group)["bundles_to_node_id"]
        return [nodes[bundle] for bundle in placement.bundles]
    except NoRoomError as error:
        return str(error)
    finally:
        await replica.remove()

async def main():
    return {
        "too wide": await place("cuda", 4, 1, seconds=1),
        "odd room": await place("cuda", 2, 3, seconds=1),
        "cpu 4x1": await place("cpu", 4, 1),
        "cpu 2x3": await place("cpu", 2, 3),
        "cuda 3x2": await place("cuda", 3, 2),
        "cuda 2x2": await place("cuda", 2, 2, spawn=True),
    }

ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
print(json.dumps(asyncio.run(main())))
"""


@pytest.mark.cluster
@pytest.mark.timeout(600)
def test_a_tensor_group_of_gpus_stays_on_one_node_or_is_refused():
    size = ("--cpus", 3, "--gpus", 3)
    with (
        shared_ray(*size) as ray,
        launch("--ray-address", ray.address, *size, env=ray.env, verb="node") as node,
    ):
        node.wait_for_line()
        env = environment(ray.env | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        command = [sys.executable, "-c", _PLACE, ray.address]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout.splitlines()[-1])

    # Packed rank by rank, these would lie three and one.
    (a, b, c, d), gpus = zip(*seen["cuda 2x2"], strict=True)
    assert a == b != c == d
    assert all(len(own) == 1 for own in gpus) and gpus[0] != gpus[1] and gpus[2] != gpus[3]
    a, b, c, d, e, f = seen["cuda 3x2"]
    assert a == b == c != d == e == f

    assert "need 4 GPUs and CPUs on one node, and the nodes have 3, 3" in seen["too wide"]
    assert "Use --tensor-parallel 2 --pipeline-parallel 2" in seen["too wide"]
    assert "Use --tensor-parallel 1 --pipeline-parallel 6" in seen["odd room"]

    assert len(seen["cpu 4x1"]) == 4 and len(set(seen["cpu 4x1"])) == 2
    a, b, c, d, e, f = seen["cpu 2x3"]
    assert a == b != c == d and e != f
    assert result.stderr.count("cross the network in every layer") == 2


@pytest.mark.parametrize(
    ("nodes", "size", "expected"),
    [("abab", 2, "aabb"), ("abcabcaa", 2, "aaaabbcc"), ("abbbaa", 2, "aabbab"), ("aba", 1, "aab")],
)
def test_ranks_follow_nodes_and_not_the_order_of_bundles(nodes, size, expected):
    bundles = bundles_by_rank(list(enumerate(nodes)), size)
    assert sorted(bundles) == list(range(len(nodes)))
    assert "".join(nodes[bundle] for bundle in bundles) == expected
