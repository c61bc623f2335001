"""Several models in real processes: one's trouble leaves the other's answers as they were."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import yaml
from safetensors.numpy import save_file

from tests.support.contexts import ok
from tests.support.models import save_random_model
from tests.support.server import FREE_PORTS, INSTEP, environment, eventually, launch
from tests.support.shared_ray import shared_ray

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

ASKED = {"prompt": [5, 6, 7], "seed": 3, "temperature": 1.0, "logprobs": 0, "ignore_eos": True}


def ask(server, model, tokens=48):
    return server.http.post("/v1/completions", json=ASKED | {"model": model, "max_tokens": tokens})


def answer(server, model):
    reply = ask(server, model)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"], reply.json()["system_fingerprint"]


def ready(server, model):
    workers = server.http.get("/v1/cluster", params={"model": model}).json()["workers"]
    return [worker for worker in workers if worker["state"] == "ready"]


def command(server, *arguments):
    run = [*INSTEP, *arguments, "--url", server.url]
    return subprocess.run(run, env=environment(), capture_output=True, text=True, input="")


def write_config(folder, *models):
    (folder / "models.yaml").write_text(yaml.dump({"cache-tokens": 16_384, "models": list(models)}))
    return folder / "models.yaml"


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("other"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def misfit(tmp_path_factory):
    """A `--lora` that only a worker can tell from a good one."""
    folder = tmp_path_factory.mktemp("misfit")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    tensors = {f"model.layers.0.other.lora_{x}.weight": np.ones((2, 2), "f4") for x in "AB"}
    save_file(tensors, folder / "adapter_model.safetensors")
    return f"sql={folder}"


def test_one_models_trouble_leaves_the_other_alone(dense_model, other_model, misfit, tmp_path):
    file = write_config(
        tmp_path,
        {"model": str(other_model), "served-model-name": "calm"},
        {"model": str(dense_model), "served-model-name": "busy", "max-queued-requests": 2},
        {"model": str(tmp_path / "missing"), "served-model-name": "absent"},
        # Only its worker finds out that the model's context is shorter.
        {"model": str(dense_model), "served-model-name": "refused", "max-context": 10**6},
        {"model": str(other_model), "served-model-name": "adapted", "lora": misfit},
    )
    with launch("--config", file, *FREE_PORTS) as server:
        server.wait_until_ready()
        assert "Ready: serving calm, busy at" in server.stdout()
        calm, busy = answer(server, "calm"), answer(server, "busy")
        assert calm[0] != busy[0]
        assert answer(server, "") == calm
        for name in ("absent", "refused", "adapted"):
            assert ask(server, name).status_code == 503
            assert f"The model '{name}' is not served." in server.stderr()

        with ExitStack() as streams:
            endless = ASKED | {"model": "busy", "max_tokens": 16_000, "stream": True}
            for _ in range(2):
                stream = server.http.stream("POST", "/v1/completions", json=endless)
                assert streams.enter_context(stream).status_code == 200
            with ThreadPoolExecutor(8) as flood:
                refusals = flood.map(lambda _: ask(server, "busy").status_code, range(32))
                assert [answer(server, "calm") for _ in range(4)] == [calm] * 4
                assert set(refusals) == {429}

        [worker], [bystander] = ready(server, "busy"), ready(server, "calm")
        psutil.Process(worker["pid"]).kill()
        eventually(lambda: server.http.get("/health?model=busy").status_code == 503)
        assert server.http.get("/health").status_code == 200
        assert answer(server, "calm") == calm
        eventually(lambda: ready(server, "busy"), 240, pause=0.2)
        assert answer(server, "busy") == busy
        assert [each["pid"] for each in ready(server, "calm")] == [bystander["pid"]]

        metrics = server.metrics()
        for name, count in (("requests_rejected_total", 32), ("worker_restarts_total", 1)):
            assert metrics[f"instep_{name}{{model=busy}}"] == count
            assert metrics[f"instep_{name}{{model=calm}}"] == 0

        assert "model is missing" in command(server, "scale", "1").stderr
        assert command(server, "scale", "1", "--model", "calm").returncode == 0
        assert "could not start" in command(server, "scale", "1", "--model", "refused").stderr
        assert "absent is not serving" in command(server, "status").stdout
        shown = json.loads(command(server, "status", "--json", "--model", "busy").stdout)
        assert [each["model"] for each in shown["workers"]] == ["busy"]


def test_a_router_finds_each_models_workers_in_other_processes(
    dense_model, other_model, misfit, tmp_path
):
    file = write_config(
        tmp_path,
        {"model": str(dense_model), "served-model-name": "first", "workers": 1},
        {"model": str(other_model), "served-model-name": "second"},
    )
    with (
        shared_ray() as ray,
        ray.launch(f"--config={file}", "--role", "router") as router,
        ray.launch(other_model, "--role", "worker", "--cache-tokens", 1024),
    ):
        router.wait_until_ready()
        second = answer(router, "second")
        assert ask(router, "first").status_code == 503
        with ray.launch(f"--config={file}", "--role", "worker", "--only", "first"):
            eventually(lambda: ready(router, "first"), 240, pause=0.2)
            assert answer(router, "first")[0] != second[0]
        eventually(lambda: not ready(router, "first"))
        assert answer(router, "second") == second

        # What was stored under the first model's name is found without that model.
        ok(router.http.post("/v1/contexts", json={"id": "kept", "model": "second", "tokens": [5]}))
        alone = (other_model, "--role", "router", "--served-model-name", "second")
        with ray.launch(*alone) as later, ray.launch(*alone, "--lora", misfit) as refused:
            later.wait_until_ready()
            assert ok(later.http.get("/v1/contexts/kept"))["tokens"] == [5]
            assert refused.wait_for_exit(240) != 0 and "Ready" not in refused.stdout()
            assert "--lora sql: The adapter is refused" in refused.stderr()
