"""Two Ray nodes, each in a network namespace, and a cable that is pulled and put back."""

import contextlib

import psutil
import pytest

from tests.e2e.api import complete, random_prompt
from tests.support.networks import HERE, two_networks
from tests.support.server import INSTEP, eventually, launch
from tests.support.shared_ray import shared_ray
from tests.support.streams import flowing

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

FLAGS = ("--workers", 2, "--threads", 1, "--cache-tokens", 65_536, "--stall-timeout", 5)
# The second of two equal requests goes to the other worker, which fetches however fast it computes.
FETCHING = ("--routing", "round-robin", "--kv-load", "always")
# The head gives a silent node up after some ten seconds, in place of its usual minute.
IMPATIENT = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "1500"}


def test_pages_and_streams_cross_to_a_node_which_is_cut_off_and_serves_again(dense_model):
    with contextlib.ExitStack() as stack:
        networks = stack.enter_context(two_networks())
        ray = stack.enter_context(shared_ray("--node-ip", HERE, "--cpus", 1, env=IMPATIENT))
        joining = ("--ray-address", ray.address, "--cpus", 1)
        far = stack.enter_context(
            launch(*joining, env=ray.env, command=(*networks.there, *INSTEP), verb="node")
        )
        far.wait_for_line()
        server = stack.enter_context(ray.serve(dense_model, *FLAGS, *FETCHING))

        cold, fetched = (complete(server, random_prompt(99, 3000), 8) for _ in range(2))
        assert fetched == cold
        assert cold.cached_tokens == 0 and fetched.cached_tokens > 2900
        eventually(lambda: server.metrics()["instep_kv_loaded_tokens_total{source=peer}"] > 2900)

        def far_worker():
            (worker,) = [w for w in server.workers() if networks.is_there(w["pid"])]
            return worker

        cut_off = far_worker()
        with flowing(server, 8) as streams:
            eventually(lambda: far_worker()["running"])
            networks.set_cable("down")
            eventually(lambda: server.metrics().get("instep_failovers_total"), pause=0.2)
            streams.assert_undisturbed_so_far()
        assert server.http.get("/health").is_success

        (log,) = ray.head.temp.glob("instep-*/ray/session/logs/gcs_server.out")
        eventually(lambda: "Node is dead" in log.read_text(), 120, pause=0.5)
        networks.set_cable("up")

        server.settled(2, without=[cut_off["id"]])
        assert not psutil.pid_exists(cut_off["pid"])
        assert "Joining again" in far.stderr()
        with flowing(server, 8) as streams:
            eventually(lambda: far_worker()["running"])
            streams.assert_undisturbed_so_far()
