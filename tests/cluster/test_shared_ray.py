"""Servers that join a cluster, change their size, lose their parts, and leave."""

import contextlib
import json
import os
import signal

import httpx
import psutil
import pytest

import instep as api
from tests.e2e.api import complete, random_prompt
from tests.support.server import READY, eventually, messages, paused
from tests.support.shared_ray import free_port, instep, probe, shared_ray
from tests.support.streams import flowing

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

CPUS = 3
SMALL = ("--threads", 1, "--cache-tokens", 65_536)


@pytest.fixture(scope="module")
def ray():
    with shared_ray("--cpus", CPUS) as cluster:
        yield cluster
    assert cluster.head.process.returncode == 0


def assert_at_baseline(ray):
    def baseline():
        seen = ray.look()
        assert seen["groups"]
        return seen["free"] == CPUS and set(seen["groups"]) == {"REMOVED"}

    eventually(baseline)


def last_line(server, status=1):
    assert server.wait_for_exit(240) == status, server.output()
    assert server.processes() == []
    assert "Traceback" not in server.output()
    return server.stderr().splitlines()[-1]


@pytest.mark.parametrize(
    "settings",
    [{"RAY_AUTH_TOKEN": "not-the-token"}, {"RAY_AUTH_TOKEN": ""}, {"RAY_AUTH_MODE": "disabled"}],
    ids=["wrong", "missing", "off"],
)
def test_a_bad_token_names_the_setting_and_is_never_shown(ray, dense_model, tmp_path, settings):
    # It may not wait for the head to change its mind.
    env = settings | {"HOME": str(tmp_path)}
    with ray.launch(dense_model, "--join-timeout", 1000, env=env) as server:
        assert "RAY_AUTH_TOKEN" in last_line(server)
        for token in ("not-the-token", ray.env["RAY_AUTH_TOKEN"]):
            assert token not in server.output() + ray.head.output()


def test_workers_that_cannot_fit_say_what_is_missing(ray, dense_model):
    with ray.launch(dense_model, "--device", "cuda", "--placement-timeout", 1) as server:
        assert "needs 1 GPU, and 0 of the cluster's 0 are free" in last_line(server)
    assert_at_baseline(ray)


def test_a_failed_load_leaves_nothing_behind(ray, dense_model):
    with ray.launch(dense_model, "--draft", "mtp") as server:
        assert "mtp" in last_line(server).lower()
    assert_at_baseline(ray)


def test_scaling_draining_and_losing_a_router_change_no_stream(ray, dense_model):
    flags = ("--workers", 2, "--routers", 2, "--drain-timeout", 1, "--placement-timeout", 5)
    with ray.serve(dense_model, *SMALL, *flags, "--log-format", "json") as server:
        scale_down_and_up(server)
        drain_one(server)
        refuse_what_cannot_be(server)
        lose_a_router(server)

        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert server.processes() == []
        assert all(json.loads(line)["process"] for line in server.output().splitlines())
        assert ray.env["RAY_AUTH_TOKEN"] not in server.output()
    assert_at_baseline(ray)


def scale_down_and_up(server):
    with flowing(server, 8) as streams:
        assert instep(server, "scale", 1).returncode == 0
        server.settled(1)
        streams.assert_undisturbed_so_far()
    assert server.metrics()["instep_failovers_total{reason=drain}"] > 0
    assert instep(server, "scale", 2).returncode == 0
    server.settled(2)


def drain_one(server):
    with flowing(server, 8) as streams:
        old = eventually(lambda: next((w for w in server.workers() if w["running"]), None))
        assert instep(server, "drain", old["id"]).returncode == 0
        eventually(lambda: old["id"] not in [worker["id"] for worker in server.workers()])
        streams.assert_undisturbed_so_far()
    server.settled(2, without=[old["id"]])
    assert not psutil.pid_exists(old["pid"])
    assert server.metrics().get("instep_worker_restarts_total", 0) == 0


def refuse_what_cannot_be(server):
    assert "There is no worker 'nobody'" in instep(server, "drain", "nobody").stderr
    refusal = instep(server, "scale", CPUS + 1)
    assert refusal.returncode == 1
    assert f"needs 1 CPU, and 0 of the cluster's {CPUS} are free" in refusal.stderr
    server.settled(2)


def lose_a_router(server):
    ports = READY.findall(messages(server.stdout()))
    urls = [f"http://127.0.0.1:{http_port}" for http_port, _ in ports]
    prompt = random_prompt(0, 8)
    options = {"max_tokens": 2000, "seed": 7, "temperature": 1.0, "ignore_eos": True}

    def generated(url):
        lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
        return next(line for line in lines if line.startswith("instep_generated_tokens_total"))

    with api.Client([f"127.0.0.1:{grpc_port}" for _, grpc_port in ports]) as client:
        before = list(map(generated, urls))
        workers = server.worker_processes()
        chunks = client.stream_generate(prompt, **options)
        seen = [next(chunks), next(chunks)]
        with paused(workers):  # Or the answer could end while its router is being looked for.
            (index,) = [i for i, url in enumerate(urls) if generated(url) != before[i]]
            listener_of(server, int(ports[index][0])).kill()
        seen += chunks

    tokens = tuple(t for chunk in seen for choice in chunk.choices for t in choice.token_ids)
    assert generated(urls[1 - index]) != before[1 - index]  # It finished the answer.

    def is_back():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{urls[index]}/health", trust_env=False).is_success

    eventually(is_back, 120, pause=0.2)
    assert tokens == complete(server, prompt, 2000).tokens
    assert seen[-1].usage.completion_tokens == 2000


def listener_of(server, port):
    return next(
        process
        for process in server.processes()
        for found in process.net_connections()
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port
    )


def test_a_lost_rank_replaces_the_whole_worker(ray, dense_model):
    def ranks():
        return {p.pid for p in ray.head.processes() if "ray::WorkerActor" in " ".join(p.cmdline())}

    with ray.serve(dense_model, *SMALL, "--tensor-parallel", 2) as server:
        (leader,) = server.workers()
        (follower,) = (old := ranks()) - {leader["pid"]}
        with flowing(server, 4) as streams:
            os.kill(follower, signal.SIGKILL)
            server.settled(1, without=[leader["id"]])
            streams.assert_undisturbed_so_far()
        assert len(ranks()) == 2
        assert ranks().isdisjoint(old)
    assert_at_baseline(ray)


def test_routers_find_workers_that_come_and_go_by_themselves(ray, dense_model):
    router_probe, old_probe = free_port(), free_port()
    worker = ("--role", "worker", *SMALL, "--drain-timeout", 1, "--kv-load", "always")
    with contextlib.ExitStack() as stack:
        router, old = (
            stack.enter_context(ray.launch(dense_model, *flags, "--probe-port", port))
            for flags, port in ((("--role", "router"), router_probe), (worker, old_probe))
        )
        router.wait_until_ready()
        old.wait_for_line()
        (first,) = router.workers()
        eventually(lambda: probe(router_probe, "/readyz") == probe(old_probe, "/readyz") == 200)
        assert "runs no workers" in instep(router, "scale", 2).stderr

        new = stack.enter_context(ray.launch(dense_model, *worker))
        router.settled(2)
        with flowing(router, 8) as streams:
            old.process.terminate()
            assert old.wait_for_exit() == 0
            router.settled(1, without=[first["id"]])
            eventually(lambda: router.metrics()["instep_kv_loaded_tokens_total{source=peer}"])
            streams.assert_undisturbed_so_far()
        assert router.metrics()["instep_failovers_total{reason=drain}"] > 0
        assert router.metrics().get("instep_worker_restarts_total", 0) == 0

        new.process.kill()
        eventually(lambda: probe(router_probe, "/readyz") == 503)
        assert probe(router_probe, "/livez") == 200
        eventually(lambda: router.workers() == [])
        assert router.metrics()["instep_worker_restarts_total{reason=crash}"] == 1
