"""Starting, stopping, dying, and sharing a machine."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import time

import httpx
import psutil
import pytest

from tests.e2e.api import complete, join, random_prompt, request_body, stream
from tests.support.server import FREE_PORTS, eventually, launch, serve

PROMPT = random_prompt(0, 8)
SMALL = ("--threads", 1, "--cache-tokens", 4096)


def assert_left_nothing(server):
    assert server.processes() == []
    assert list(server.temp.glob("instep-*")) == []
    assert "Traceback" not in server.output()


def listening(server):
    sockets = [found for process in server.processes() for found in process.net_connections()]
    return [found.laddr for found in sockets if found.status == psutil.CONN_LISTEN]


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def find_process(server, title):
    return next((found for found in server.processes() if title in " ".join(found.cmdline())), None)


def test_a_killed_worker_is_replaced_and_sigterm_then_drains(slow_model):
    with serve(slow_model, *SMALL) as server:
        reference = complete(server, PROMPT, 300)
        (first,) = server.workers()

        chunks = stream(server, PROMPT, 300)
        seen = [next(chunks)]
        os.kill(first["pid"], signal.SIGKILL)
        assert join([*seen, *chunks]) == reference

        (second,) = server.workers()
        assert second["state"] == "ready"
        assert second["pid"] != first["pid"]
        assert second["computed_tokens_total"] > 0  # It finished the answer.

        chunks = stream(server, PROMPT, 600)
        seen = [next(chunks)]
        # To the whole group, as `timeout` and shells send it.
        os.killpg(server.process.pid, signal.SIGTERM)
        eventually(lambda: server.http.get("/health").status_code == 503)
        late = server.http.post("/v1/completions", json=request_body(PROMPT, 1))
        drained = join([*seen, *chunks])

        assert late.status_code == 503
        assert drained.completion_tokens == 600
        assert drained.logprobs[:300] == reference.logprobs
        assert server.wait_for_exit() == 0
        assert_left_nothing(server)


def test_a_second_ctrl_c_stops_at_once(slow_model):
    with serve(slow_model, *SMALL, "--drain-timeout", 1000) as server:
        chunks = stream(server, PROMPT, 4000)
        next(chunks)
        os.killpg(server.process.pid, signal.SIGINT)
        eventually(lambda: server.http.get("/health").status_code == 503)
        time.sleep(0.3)  # Any sooner, and it counts as the same signal passed on.
        os.killpg(server.process.pid, signal.SIGINT)

        with pytest.raises(httpx.TransportError):
            list(chunks)
        assert server.wait_for_exit() == 0
        assert_left_nothing(server)


@pytest.mark.parametrize(
    ("stage", "number"), [("gcs_server", signal.SIGINT), ("ray::WorkerActor", signal.SIGTERM)]
)
def test_a_signal_during_start_up_ends_it_cleanly(tiny_model, stage, number):
    with launch(tiny_model, *FREE_PORTS, *SMALL) as server:
        eventually(lambda: find_process(server, stage))
        os.killpg(server.process.pid, number)

        assert server.wait_for_exit() == 0
        assert "Ready" not in server.stdout()
        assert_left_nothing(server)


def test_sigterm_ends_a_stalled_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(60)
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        with launch("owner/model", *FREE_PORTS, env=env) as server, hub.accept()[0]:
            server.process.terminate()

            assert server.wait_for_exit() == 0
            assert_left_nothing(server)


def test_two_servers_share_a_machine_and_end_separately(tiny_model, tmp_path):
    # Run from a folder whose code would break any process that imported it.
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    for module in ("torch", "tokenizers", "psutil"):
        (folder / f"{module}.py").write_text("raise SystemExit('code from the model folder ran')")
    with socket.create_server(("127.0.0.1", 0)) as other_ray:
        other_ray.setblocking(False)
        settings = {
            "RAY_ADDRESS": f"127.0.0.1:{other_ray.getsockname()[1]}",
            "INSTEP_MODEL": ".",
            "INSTEP_HTTP_PORT": "0",
            "INSTEP_GRPC_PORT": "0",
            "INSTEP_MAX_CONTEXT": "512",
        }
        with (
            launch(tiny_model, *FREE_PORTS, *SMALL, "--workers", 3) as first,
            launch(*SMALL, env=settings, cwd=folder) as second,
        ):
            first.wait_until_ready()
            second.wait_until_ready()
            answer = complete(first, PROMPT, 8)
            assert [worker["state"] for worker in first.workers()] == ["ready"] * 3
            assert len(listening(first)) > 2
            assert all(is_loopback(address.ip) for address in listening(first))
            assert psutil.Process(first.workers()[0]["pid"]).nice() == psutil.Process().nice()

            first.process.kill()
            eventually(lambda: not first.processes())
            assert_left_nothing(first)
            assert complete(second, PROMPT, 8) == answer

            for streamed in (True, False):
                body = request_body(random_prompt(1, 600), 1, stream=streamed)
                refusal = second.http.post("/v1/completions", json=body)
                assert refusal.status_code == 400
                assert "600" in refusal.json()["error"]["message"]
                assert "512" in refusal.json()["error"]["message"]

            find_process(second, "raylet/raylet").kill()
            assert second.wait_for_exit() == 1
            assert second.stderr().splitlines()[-1].startswith("instep: error: ")
            assert_left_nothing(second)
        with pytest.raises(BlockingIOError):
            other_ray.accept()


def test_only_the_two_frontends_leave_loopback_and_rays_api_server_never_runs(tiny_model):
    with serve(tiny_model, *SMALL, "--host", "0.0.0.0") as server:
        frontends = {server.http.base_url.port, int(server.grpc_target.split(":")[1])}

        assert {found.port for found in listening(server) if not is_loopback(found.ip)} == frontends
        logs = {log.name for log in server.temp.glob("instep-*/ray/session/logs/*")}
        assert "raylet.out" in logs
        assert "dashboard.log" not in logs
        # The keeper forwards the actors' logs, with no process for that.
        eventually(lambda: "worker-0: Loading weights" in server.stderr())
        assert find_process(server, "log_monitor") is None


def test_a_failed_first_load_is_one_line(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 9}))

    with launch(folder, *FREE_PORTS, *SMALL) as server:
        assert server.wait_for_exit() == 1
        (line,) = [line for line in server.output().splitlines() if " info " not in line]
        assert line.startswith("instep: error: ")
        assert "layers." in line
        assert_left_nothing(server)
