"""A real server is paused for longer than any of its timeouts, and loses nothing."""

import os
import time

import pytest

from tests.support.server import paused, serve
from tests.support.streams import flowing

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

# Past the supervisor's 30 s for a router, and the 30 s of Ray's keepalive.
PAUSE_SECONDS = 35
FLAGS = ("--threads", 1, "--cache-tokens", 65_536, "--stall-timeout", 10, "--client-timeout", 20)


def actors(server):
    return {p.pid for p in server.processes() if "Actor" in " ".join(p.cmdline())}


@pytest.mark.parametrize("layout", [(), ("--pipeline-parallel", 2)], ids=["one rank", "two ranks"])
def test_ctrl_z_and_docker_pause_lose_nothing(dense_model, layout):
    with serve(dense_model, *FLAGS, *layout) as server:
        with flowing(server, 2) as streams:
            before = actors(server)
            with paused(server.processes()):
                time.sleep(PAUSE_SECONDS)
            streams.assert_undisturbed_so_far()

        # Ctrl-Z reaches only the terminal's process group, so the routers and workers run on.
        with paused([p for p in server.processes() if os.getpgid(p.pid) == server.process.pid]):
            time.sleep(PAUSE_SECONDS)

        # The supervisor has looked at its actors again once it has carried out an order.
        server.http.post("/v1/cluster/scale", json={"workers": 1}).raise_for_status()
        assert actors(server) == before
        metrics = server.metrics()
        assert metrics["instep_failovers_total"] == metrics["instep_worker_restarts_total"] == 0
        assert "Starting another" not in server.output()
