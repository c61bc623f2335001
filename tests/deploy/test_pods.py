"""The rendered pods, run as local processes: a chart can be valid and still not start."""

import contextlib
import os
import ssl
import subprocess
import sys

import pytest

from tests.support.deploy.api_server import make_certificate
from tests.support.deploy.chart import EXAMPLES, Release
from tests.support.deploy.client import STREAMS, TOKENS, Client
from tests.support.deploy.local_release import run_locally
from tests.support.deploy.network import GATEWAY
from tests.support.models import save_random_model
from tests.support.programs import program
from tests.support.server import eventually

pytestmark = [
    pytest.mark.deploy,
    pytest.mark.timeout(900),
    pytest.mark.skipif(
        sys.platform != "linux" or os.geteuid() != 0, reason="network namespaces need root on Linux"
    ),
]

FOLDER = 'my "tiny" model\'s $(POD_IP)'
MODEL = f"/models/{FOLDER}"
SERVICE = "instep-llm"
VALUES = {
    "model": {"name": MODEL},
    "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
    "extraArgs": ["--cache-tokens=8192", "--threads=1"],
}


@pytest.fixture(scope="module")
def claims(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_random_model(folder / FOLDER)
    return {"models": folder}


@contextlib.contextmanager
def redis_server(folder):
    settings = ["--bind", GATEWAY, "--port", "6379", "--requirepass", "p@ss word", "--save", ""]
    with subprocess.Popen([program("redis-server"), *settings], cwd=folder) as process:
        try:
            yield
        finally:
            process.kill()


def helm_test(local):
    pod = local.start("test")
    return pod.wait(240), pod.log()


def test_the_trial_serves_and_comes_back_after_losing_its_heads_state(tmp_path, claims):
    with run_locally(Release(EXAMPLES["cpu-trial"], VALUES), tmp_path, {}, claims) as local:
        status, log = helm_test(local)
        assert status == 1 and "did not answer" in log

        # Kubernetes starts pods in any order. A router with no worker is alive, but not ready.
        router, head, valkey = map(local.start, ("router", "head", "valkey"))
        local.wait_until_ready(head)
        eventually(lambda: router.passes("livenessProbe"))
        assert not router.passes("readinessProbe")
        worker = local.start("worker")
        local.wait_until_ready(router, worker)

        client = Client(f"http://{local.hosts[SERVICE]}:8000", MODEL)
        answer = client.chat()
        status, log = helm_test(local)
        assert status == 0 and log.startswith(f"{MODEL} answered")

        # The trial's Valkey has no claim.
        valkey.kill()
        valkey = local.start("valkey")
        eventually(lambda: router.exits and worker.exits, 240)
        local.wait_until_ready(head, router, worker, restarts=1)
        assert client.chat() == answer

        for pod in (router, worker, head, valkey):
            pod.delete()
        assert [pod.wait() for pod in (router, worker, head, valkey)] == [0, 0, 0, 0]


def test_streams_outlast_the_head_an_upgrade_and_a_drain(tmp_path, claims):
    certificate, key = make_certificate(tmp_path, "IP:10.96.0.1,IP:10.96.0.2")
    secrets = {
        "api-keys": {"team": "\ufeff# Ours.\r\nsk-one,sk-two\r\n"},
        "admin": {"key": "sk-admin\n"},
        "tls": {"tls.crt": certificate.read_text(), "tls.key": key.read_text()},
        "redis": {"url": f"redis://:p%40ss%20word@{GATEWAY}:6379\n"},
        "ray": {"auth_token": "a-token-from-a-file\n"},
    }
    names = {
        "apiKeys": "api-keys",
        "adminKey": "admin",
        "tls": "tls",
        "rayToken": "ray",
        "headRedis": "redis",
        "contextStore": "redis",
    }
    values = {"secrets": {use: {"name": name} for use, name in names.items()}, "drainTimeout": 240}
    release = Release(EXAMPLES["cpu-trial"], VALUES, values)
    assert "valkey" not in release.pods
    with run_locally(release, tmp_path, secrets, claims) as local, redis_server(tmp_path):
        head, router, worker = map(local.start, ("head", "router", "worker"))
        local.wait_until_ready(head, router, worker)
        url = f"https://{local.hosts[SERVICE]}:8000"
        trust = ssl.create_default_context(cafile=certificate)
        client = Client(url, MODEL, "sk-two", trust)
        assert Client(url, MODEL, None, trust).http.get("/v1/models").status_code == 401
        assert Client(url, MODEL, "sk-admin", trust).http.post("/v1/cache/reset").is_success
        assert helm_test(local)[0] == 0
        answer = client.chat(TOKENS)

        with client.traffic() as texts:
            head.kill()
            with_no_head = len(texts) + 2 * STREAMS
            eventually(lambda: len(texts) >= with_no_head, 240)
            head = local.start("head")
            local.wait_until_ready(head)

            # An upgrade. That new pods can join also shows that the new head knows the old ones.
            new_router, new_worker = local.start("router"), local.start("worker")
            local.wait_until_ready(new_router, new_worker)
            eventually(lambda: [w["state"] for w in client.workers()] == ["ready", "ready"])
            worker.delete()
            assert worker.wait() == 0
            assert client.crashes() == 0
            router.delete()
            assert router.wait() == 0
        assert set(texts) == {answer}

        # Seconds long, so that it outlasts the signal and the probe on a busy machine too.
        long_answer = client.chat(5 * TOKENS)
        with client.streaming(5 * TOKENS) as text:
            new_router.terminate()
            eventually(lambda: not new_router.passes("readinessProbe"))
            assert not text.done()
        assert text.result() == long_answer
        assert new_router.wait() == 0
        assert [pod.name for pod in local.pods if pod.exits] == []


def test_kuberays_router_serves_once_a_worker_pod_arrives(tmp_path, claims):
    """`instep node` stands in for the `ray start` that the operator would add to Ray's pods."""
    release = Release(EXAMPLES["cpu-trial"], VALUES, {"kuberay": {"enabled": True}})
    plain = Release().container("head")
    stand_in = {k: v for k, v in plain.items() if k in ("command", "ports") or "Probe" in k}
    (group,) = release.one("RayCluster")["spec"]["workerGroupSpecs"]
    joining = ["--ray-address=instep-llm-head:6379", "--node-ip=$(POD_IP)", "--probe-port=8081"]
    joining += [f"--{kind}={group['rayStartParams'][f'num-{kind}']}" for kind in ("cpus", "gpus")]
    release.container("head").update(stand_in, args=plain["args"])
    release.container("worker").update(stand_in, args=joining)

    with run_locally(release, tmp_path, {}, claims) as local:
        head, router, _ = map(local.start, ("head", "router", "valkey"))
        local.wait_until_ready(head)
        assert not router.passes("readinessProbe")
        local.wait_until_ready(local.start("worker"), router)
        assert Client(f"http://{local.hosts[SERVICE]}:8000", MODEL).chat()
        router.terminate()
        assert router.wait() == 0
