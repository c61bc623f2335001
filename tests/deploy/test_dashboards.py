"""A real Prometheus scrapes a real cluster under load, and is asked what Grafana would ask."""

import json
import os
import re
import signal
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deploy.dashboards.pages import files
from tests.support.deploy.prometheus import evaluate, prometheus
from tests.support.models import save_random_model
from tests.support.nvml import stand_in_environment
from tests.support.programs import ROOT, program
from tests.support.server import eventually, serve

DASHBOARDS = {path.name: path.read_text() for path in (ROOT / "helm/files/dashboards").iterdir()}
VARIABLES = {
    "$namespace": "n",
    "$job": ".*",
    "$model": ".*",
    "$__rate_interval": "10m",
    "$__range": "1h",
}
CHOSEN = "chosen-by-a-caller"


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_dashboards_are_what_the_generator_writes():
    assert files() == DASHBOARDS, "Run python -m deploy.dashboards."


@pytest.mark.deploy
@pytest.mark.timeout(900)
def test_every_query_has_data_after_a_load_and_a_crash(tmp_path):
    """One test, since each would need a cluster of its own when tests run side by side."""
    flags = ("--workers=2", "--threads=1", "--cache-tokens=8192", "--draft=ngram")
    flags += ("--kv-host-memory=8MiB", "--draft-tokens=3")
    gpus = stand_in_environment(tmp_path)
    with (
        serve(save_random_model(tmp_path / "model"), *flags, env=gpus) as server,
        prometheus([server.url.removeprefix("http://")], tmp_path) as api,
    ):
        eventually(lambda: [w["state"] for w in server.workers()] == ["ready"] * 2, 240)
        eventually(lambda: values(api, "instep_workers_ready"))
        load(server)
        send_what_callers_choose(server)
        crash_under_a_stream(server)
        exposed = server.http.get("/metrics").text
        moment = values(api, "time()")[0]
        # Queries are as of this scrape, since a later one that timed out would leave no data.
        scraped, *_ = eventually(lambda: values(api, f"timestamp(instep_workers_ready) > {moment}"))

        queries = [
            target["expr"]
            for text in DASHBOARDS.values()
            for panel in json.loads(text)["panels"]
            for target in panel["targets"]
        ]
        assert len(queries) > 50
        assert [query for query in queries if not values(api, query, scraped)] == []
        for text in DASHBOARDS.values():
            for variable in json.loads(text)["templating"]["list"][1:]:
                among, label = re.fullmatch(
                    r"label_values\((.+), (\w+)\)", variable["query"]
                ).groups()
                assert values(api, f"count({among} unless on ({label}) vector(0))", scraped)
        alerts = (ROOT / "helm/files/alerts.yaml").read_text()
        selectors = re.findall(r"instep_\w+\{.*?\}", alerts)
        assert [each for each in selectors if not values(api, each, scraped)] == []

    check = [program("promtool"), "check", "metrics"]
    done = subprocess.run(check, input=exposed, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    check_that_labels_are_bounded(exposed)


def check_that_labels_are_bounded(exposed):
    labels = defaultdict(set)
    for family in text_string_to_metric_families(exposed):
        for sample in family.samples:
            for name, value in sample.labels.items():
                labels[name].add(value)
    assert CHOSEN not in exposed.lower()
    assert labels.keys() == {
        "le",
        "model",
        "outcome",
        "reason",
        "source",
        "tier",
        "state",
        "front",
        "code",
        "position",
        "worker",
        "fingerprint",
        "rank",
        "host",
        "gpu",
        "kind",
        "key",
        "track",
        "max_lora",
        "running_lora_adapters",
        "waiting_lora_adapters",
    }
    assert labels["position"] == {"1", "2", "3"}
    assert len(labels["worker"]) <= 2


def complete(**fields):
    # One token over and over, which an n-gram drafter gets right.
    return {"prompt": [100, 101] * 30, "logit_bias": {"100": 100}, "max_tokens": 24, **fields}


def load(server):
    def ask(seed):
        server.http.post("/v1/completions", json=complete(seed=seed)).raise_for_status()

    with ThreadPoolExecutor(4) as clients:
        list(clients.map(ask, range(16)))


def send_what_callers_choose(server):
    headers = dict.fromkeys(("X-Request-Id", "User-Agent", "Authorization"), CHOSEN)
    for field in ("model", "user", "cache_salt", "prompt", CHOSEN):
        server.http.post("/v1/completions", json=complete(**{field: CHOSEN}), headers=headers)
    server.http.get(f"/v1/{CHOSEN}?{CHOSEN}")
    server.http.get(f"/v1/models/{CHOSEN}")


def crash_under_a_stream(server):
    body = complete(stream=True, max_tokens=8000)
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        next(lines := stream.iter_lines())
        [busy] = eventually(lambda: [worker for worker in server.workers() if worker["running"]])
        os.kill(busy["pid"], signal.SIGKILL)
        eventually(lambda: server.metrics()["instep_failover_pause_seconds_count"], 120)
        next(lines)


def values(api, query, time=None):
    for variable, value in VARIABLES.items():
        query = query.replace(variable, value)
    return evaluate(api, query, time)
