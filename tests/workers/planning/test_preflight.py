"""A hub model is planned, and a layout that cannot fit refused, before any weights move."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

import instep
from instep._cli.server.config import cluster_config, with_files
from instep_core.checkpoint import model_outline as outlines
from instep_core.checkpoint.model_outline import model_outline, needs_download
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_workers.hardware import devices, host
from instep_workers.models.registry import check_supported
from instep_workers.planning import preflight
from instep_workers.planning.gpus import GPUS
from instep_workers.planning.planner import Planner
from instep_workers.startup.build import start_engine
from tests.support.gguf_files import TOKENS, convert
from tests.support.models import save_random_model
from tests.support.plans import GIB, LLAMA_8B

# 43 GiB of weights in few layers, which are quick to trace.
WIDE = LLAMA_8B | {"num_hidden_layers": 4, "intermediate_size": 32 * 14336}


class WeightsFetchedError(BaseException):
    pass


class Hub:
    def __init__(self, cache):
        self.folder = cache / "models--owner--model" / "snapshots" / ("c" * 40)
        self.files = {"config.json": json.dumps(WIDE).encode(), "model.safetensors": None}

    def list_repo_files(self, repo, revision):
        return list(self.files)

    def hf_hub_download(self, repo, name, revision):
        if name != "config.json":
            raise WeightsFetchedError
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(self.files[name])
        return str(self.folder / name)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", fake.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    return fake


def serve(**given):
    with_files(cluster_config("owner/model", given | {"step_tokens": 64}))


def test_serve_names_a_layout_that_fits_and_then_accepts_it(hub, monkeypatch):
    monkeypatch.setattr(devices, "gpu_obstacle", lambda: None)
    monkeypatch.setattr(preflight, "installed_gpu", lambda: GPUS["l40s"])
    with pytest.raises(ConfigError, match=r"does not fit with --tensor-parallel 1.*is [a-z-]+ 2,"):
        serve(gpu_layers=4)
    with pytest.raises(WeightsFetchedError):
        serve(tensor_parallel=2)


def test_a_model_larger_than_the_gpu_is_fetched_only_if_a_split_fits(hub, monkeypatch):
    monkeypatch.setattr(devices, "gpu_obstacle", lambda: None)
    monkeypatch.setattr(preflight, "installed_gpu", lambda: GPUS["rtx-4080"])
    monkeypatch.setattr(host, "free_memory", lambda: 40 * GIB)
    with pytest.raises(WeightsFetchedError):
        serve()
    with pytest.raises(ConfigError, match="nor with any --gpu-layers"):
        serve(gpu_memory_fraction=0.5)
    monkeypatch.setattr(host, "free_memory", lambda: 16 * GIB)
    with pytest.raises(ConfigError, match=r"that --gpu-layers 1 leaves to the CPU need \d+ MiB"):
        serve()


@pytest.mark.parametrize(
    "start",
    [
        lambda: serve(device="cpu"),
        lambda: instep.LLM("owner/model", device="cpu"),
        lambda: start_engine(EngineConfig(model="owner/model", device="cpu")),
    ],
    ids=["serve", "LLM", "remote worker"],
)
def test_weights_beyond_the_hosts_memory_are_not_fetched(hub, monkeypatch, start):
    monkeypatch.setattr(host, "free_memory", lambda: 32 * GIB)
    with pytest.raises(ConfigError, match="--quantize q8_0"):
        start()
    monkeypatch.setattr(host, "free_memory", lambda: 64 * GIB)
    with pytest.raises(WeightsFetchedError):
        start()


def test_ranks_that_the_model_does_not_allow_are_refused_first(hub):
    with pytest.raises(ConfigError, match="Use at most 32"):
        serve(device="cpu", tensor_parallel=33)


@pytest.fixture
def served_file(monkeypatch):
    """Answers for any file of the hub with `data`, and records how much it sends."""

    class Handler(BaseHTTPRequestHandler):
        data, sent = b"", []

        def do_HEAD(self):
            self._start(200, len(self.data))

        def do_GET(self):
            part = self.data[: int(self.headers["Range"].partition("-")[2]) + 1]
            self.sent.append(len(part))
            self._start(206, len(part))
            self.wfile.write(part)

        def _start(self, status, length):
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/file"
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *_, **__: url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield Handler
        server.shutdown()


def test_a_gguf_file_on_the_hub_is_planned_from_its_header(hub, served_file, tmp_path, monkeypatch):
    sizes = {"hidden_size": 192, "intermediate_size": 256}
    folder = save_random_model(tmp_path / "model", vocab_size=len(TOKENS), **sizes)
    convert(folder).write(path := tmp_path / "m-F32.gguf")
    hub.files, served_file.data = {path.name: None}, path.read_bytes()
    monkeypatch.setattr(outlines, "_FIRST_BYTES", 1000)

    def plan(model):
        with model_outline(model, None, check_supported) as files:
            return Planner(files, EngineConfig(model="any"), GPUS["l4"]).plan(1)

    assert needs_download("owner/model:F32", None) and not needs_download(str(path), None)
    assert plan("owner/model:F32") == plan(str(path))
    assert len(served_file.sent) > 1 and sum(served_file.sent) < len(served_file.data) / 10

    served_file.data = served_file.data[:3000]
    with pytest.raises(ConfigError, match=r"^m-F32\.gguf of owner/model is damaged"):
        plan("owner/model:F32")
