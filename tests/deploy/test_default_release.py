"""One running release with the default values, whose pods are killed in turn under load."""

import contextlib
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis

from tests.support.deploy.chart import Release
from tests.support.deploy.client import STREAMS, TOKENS, Client
from tests.support.deploy.local_release import run_locally
from tests.support.deploy.prometheus import evaluate, prometheus
from tests.support.models import save_random_model
from tests.support.server import eventually

pytestmark = [
    pytest.mark.deploy,
    pytest.mark.timeout(900),
    pytest.mark.skipif(
        sys.platform != "linux" or os.geteuid() != 0, reason="network namespaces need root on Linux"
    ),
]

MODEL = "/models/tiny"
# No more than a machine with no GPU and no hub needs.
VALUES = {
    "model": {"name": MODEL},
    "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
    "worker": {"gpu": {"enabled": False}},
    "extraArgs": ["--cache-tokens=8192", "--threads=1"],
}
RAYS_PATIENCE = 60
GENERATE = {"max_tokens": 200, "seed": 7, "temperature": 1, "ignore_eos": True, "stream": True}


class Running:
    """The pods, by role, and a client of the router that is never killed."""

    def __init__(self, local):
        self.local = local
        self.pods = {role: local.start(role) for role in ("head", "valkey", "worker", "router")}
        lasting = local.start("router")
        local.wait_until_ready(lasting, *self.pods.values())
        self.client = client_of(lasting)
        self.answer = self.client.chat(TOKENS)
        self.contexts = []
        self.write_a_context()
        self.tokens = self.read(self.contexts[0])

    def replace(self, role):
        self.pods[role] = self.local.start(role)
        self.local.wait_until_ready(self.pods[role])

    def read(self, name):
        return self.client.http.get(f"/v1/contexts/{name}").raise_for_status().json()["tokens"]

    def write_a_context(self, client=None):
        http = (client or self.client).http
        name = http.post("/v1/contexts", json={"tokens": [5, 6, 7]}).raise_for_status().json()["id"]
        with http.stream("POST", f"/v1/contexts/{name}/generate", json=GENERATE) as reply:
            events = [line[6:] for line in reply.raise_for_status().iter_lines() if line]
        assert events[-1] == "[DONE]" and "error" not in json.loads(events[-2]), events[-2:]
        self.contexts.append(name)

    @contextlib.contextmanager
    def load(self, refusals=False):
        """Chats and writes contexts with no pause, and gives the growing list of chats.

        It ends once both go on, and checks every answer, and every context so far.
        """
        texts, enough = [], threading.Event()

        def repeat(call):
            while not enough.is_set():
                try:
                    call()
                except httpx.HTTPStatusError as error:
                    if not (refusals and error.response.status_code == 503):
                        raise
                    enough.wait(0.2)

        def until_both_go_on():
            chats, contexts = len(texts) + STREAMS, len(self.contexts) + 1

            def gone_on():
                for loop in filter(lambda loop: loop.done(), loops):
                    loop.result()
                return len(texts) >= chats and len(self.contexts) >= contexts

            eventually(gone_on, 240)

        calls = [lambda: texts.append(self.client.stream())] * STREAMS + [self.write_a_context]
        with ThreadPoolExecutor(len(calls)) as pool:
            loops = [pool.submit(repeat, call) for call in calls]
            try:
                until_both_go_on()
                yield texts
                until_both_go_on()
            finally:
                enough.set()
        for loop in loops:
            loop.result()
        assert set(texts) == {self.answer}
        assert len(self.tokens) == 3 + GENERATE["max_tokens"]
        assert [name for name in self.contexts if self.read(name) != self.tokens] == []
        assert [pod.name for pod in self.local.pods if pod.exits] == []


def client_of(router, model=MODEL):
    return Client(f"http://{router.address}:8000", model)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    save_random_model(models / "tiny")
    save_random_model(models / "other", seed=1)
    folder = tmp_path_factory.mktemp("pods")
    with run_locally(Release(VALUES), folder, {}, {"models": models}) as local:
        yield Running(local)


@pytest.mark.parametrize("role", ["valkey", "head"])
def test_streams_and_contexts_outlast(running, role):
    with running.load() as texts:
        running.pods[role].kill()
        meanwhile = len(texts) + 2 * STREAMS
        eventually(lambda: len(texts) >= meanwhile, 240)
        if role == "valkey":
            eventually(lambda: "Starting again" in running.pods["head"].log())
        running.replace(role)
        running.local.wait_until_ready(running.pods["head"])


def test_pods_outlast_a_head_that_is_away_for_longer_than_ray_would_wait(running):
    running.pods["valkey"].kill()
    eventually(lambda: not running.pods["head"].passes("readinessProbe"))
    time.sleep(RAYS_PATIENCE + 10)
    assert running.client.chat(TOKENS) == running.answer
    running.replace("valkey")
    running.local.wait_until_ready(*running.pods.values())
    with running.load():
        pass


def test_a_killed_router_takes_only_its_own_streams(running):
    doomed = client_of(running.pods["router"])
    running.write_a_context(doomed)
    with running.load():
        with doomed.streaming(tokens=8000) as text:
            running.pods["router"].kill()
        with pytest.raises(httpx.TransportError):
            text.result()


def test_streams_wait_for_the_only_workers_successor(running):
    """That it can join also shows that the head has its state."""
    with running.load(refusals=True):
        running.pods["worker"].kill()
        running.replace("worker")
    assert running.client.crashes() > 0


def test_the_scalers_queries_follow_the_load(running, tmp_path):
    scaled = {"autoscaling": {"enabled": True}, "prefill": {"replicas": 1}}
    scalers = Release(VALUES, scaled).all("ScaledObject")
    requests, caches, prompts = (
        trigger["metadata"]["query"] for each in scalers for trigger in each["spec"]["triggers"]
    )
    routers = [f"{pod.address}:8000" for pod in running.local.pods if pod.role == "router"]
    with prometheus(routers, tmp_path, "instep-llm", "team") as api:
        eventually(lambda: [evaluate(api, q) for q in (requests, caches, prompts)] == [[0]] * 3)
        with running.client.traffic():
            eventually(lambda: evaluate(api, requests) == [STREAMS], pause=0.2)
            eventually(lambda: any(0 < used < 1 for used in evaluate(api, caches)), pause=0.2)
        eventually(lambda: evaluate(api, requests) == evaluate(api, caches) == [0], pause=0.2)
        # With no router to scrape there is no value, rather than a zero.
        assert evaluate(api, requests.replace("instep-llm", "instep-other")) == []


def test_a_second_model_spans_nodes_joins_past_full_contexts_and_drains(running):
    local = running.local
    spanning = {"nodes": 2, "pipelineParallel": 2}
    model = {"name": "/models/other", "servedName": "other"}
    release = Release(VALUES, {"extraModels": {"big": {"model": model, "worker": spanning}}})
    password = local.secrets["instep-llm-valkey"]["password"]
    with redis.Redis(local.hosts["instep-llm-valkey"], 6380, password=password) as store:
        assert store.config_get("maxmemory") == {"maxmemory": str(2**30)}
        store.config_set("maxmemory", 1)
        assert running.client.http.post("/v1/contexts", json={"tokens": [5]}).status_code == 429

        # The stranger joins first, and has as much room as the group's own nodes.
        stranger = local.start("big-worker-node", release, group="another")
        local.wait_until_ready(stranger)
        leader, router = local.start("big-worker", release), local.start("router", release)
        nodes = [local.start("big-worker-node", release) for _ in range(2)]
        local.wait_until_ready(leader, *nodes)
        store.config_set("maxmemory", 2**30)

    client = client_of(router, "other")
    # Until it is ready it gets no traffic, and passes what does come to the older routers.
    eventually(lambda: router.passes("readinessProbe") and serves(client), 240, pause=0.5)
    answer = client.chat(TOKENS)
    assert client_of(router).chat(TOKENS) == running.answer != answer
    stranger.terminate()
    assert stranger.wait() == 0

    with client.streaming() as text:
        for node in nodes:
            node.terminate()
        eventually(lambda: all("Waiting for this node's worker" in node.log() for node in nodes))
        assert client.chat(TOKENS) == answer
        leader.terminate()
    assert text.result() == answer
    assert [pod.wait() for pod in (leader, *nodes)] == [0, 0, 0]


def serves(client):
    with contextlib.suppress(httpx.TransportError):
        return all(
            client.http.get("/health", params={"model": m}).is_success for m in (MODEL, "other")
        )
