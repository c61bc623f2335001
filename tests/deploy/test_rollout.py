"""A change of model, and a canary, with the rendered pods as processes.

The test plays the Deployments' controller: an old pod goes only once a new one is ready.
"""

import contextlib
import os
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.deploy.chart import EXAMPLES, Release
from tests.support.deploy.client import CHAT
from tests.support.deploy.local_release import run_locally
from tests.support.models import save_random_model
from tests.support.server import eventually

pytestmark = [
    pytest.mark.deploy,
    pytest.mark.timeout(900),
    pytest.mark.skipif(
        sys.platform != "linux" or os.geteuid() != 0, reason="network namespaces need root on Linux"
    ),
]


def release(model, **more):
    values = {
        "model": {"name": f"/models/{model}", "servedName": "chat"},
        "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
        "extraArgs": ["--cache-tokens=8192", "--threads=1"],
    }
    return Release(EXAMPLES["cpu-trial"], values, more)


def ask(http, tokens=4):
    reply = http.post("/v1/chat/completions", json=CHAT | {"model": "chat", "max_tokens": tokens})
    assert reply.status_code == 200, reply.text
    return reply.json()["system_fingerprint"], reply.json()["choices"][0]["message"]["content"]


@contextlib.contextmanager
def load(url):
    """Two callers, of which one keeps its connection. Gives the list of answers, or raises."""
    answers, enough = [], threading.Event()

    def keep_asking(kept):
        limits = httpx.Limits(max_keepalive_connections=kept)
        # As any client does, it connects again if the idle connection was closed under it.
        with httpx.Client(base_url=url, trust_env=False, timeout=240, limits=limits) as http:
            while not enough.wait(0.25):
                with contextlib.suppress(*[httpx.RemoteProtocolError, httpx.ReadError] * kept):
                    answers.append(ask(http))

    with ThreadPoolExecutor(2) as pool:
        loops = [pool.submit(keep_asking, kept) for kept in (0, 1)]
        try:
            eventually(lambda: answers)
            yield answers
        finally:
            enough.set()
            for loop in loops:
                loop.result()


def test_a_canary_gets_its_share_and_traffic_then_follows_the_workers(tmp_path):
    for seed, name in enumerate(("old", "new")):
        save_random_model(tmp_path / "models" / name, seed=seed)
    canary = {"replicas": 1, "share": 0.2, "model": {"name": "/models/new"}}
    before, after = release("old", canary=canary), release("new")
    with run_locally(before, tmp_path, {}, {"models": tmp_path / "models"}) as local:
        roles = ("valkey", "head", "router", "worker", "worker")
        *_, old_router, first, second = pods = [local.start(role) for role in roles]
        local.wait_until_ready(*pods)
        url = f"http://{local.hosts['instep-llm']}:8000"
        http = httpx.Client(base_url=url, trust_env=False, timeout=240)
        old = ask(http)

        def new_answers(count):
            return count - Counter(ask(http) for _ in range(count))[old]

        canaries = [local.start("canary-router"), local.start("canary-worker")]
        local.wait_until_ready(*canaries)
        new = eventually(lambda: (answer := ask(http)) != old and answer)
        assert new_answers(50) == 10

        with load(url) as answers:
            for pod in canaries:
                pod.terminate()
            assert [pod.wait() for pod in canaries] == [0, 0]
            new_router, third = local.start("router", after), local.start("worker", after)
            local.wait_until_ready(third)
            eventually(lambda: ask(http) == new, 240)
        assert new_answers(30) == 10  # One worker of three.
        http.close()

        with load(url) as later:
            first.delete()
            assert first.wait() == 0
            local.wait_until_ready(local.start("worker", after))
            assert not new_router.passes("readinessProbe")
            second.delete()
            local.wait_until_ready(new_router)
            assert old_router.ready
            old_router.delete()
            assert [second.wait(), old_router.wait()] == [0, 0]
            ended = len(later)
            eventually(lambda: len(later) > ended + 4)
        print(f"{len(answers) + len(later)} answers under load")
        assert {*answers, *later} == {old, new} and set(later[ended:]) == {new}
        assert [pod.name for pod in local.pods if pod.exits] == []
