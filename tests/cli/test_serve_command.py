"""All that `instep serve` does before Ray starts."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

import instep
import instep_cluster.serve
from instep._cli import main
from instep_core.config import EngineConfig
from instep_router.access.config import read_access
from instep_router.config import RouterConfig
from tests.support.server import FREE_PORTS, environment


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command line in this process. `run.started` lists the clusters it asked for."""

    def run(*arguments, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(sys, "argv", ["instep", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    run.started = []
    for name in [name for name in os.environ if name.startswith("INSTEP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(
        instep_cluster.serve, "serve", lambda config, *_: run.started.append(config)
    )
    monkeypatch.setattr(
        instep_cluster.serve, "keep_node", lambda node, *_: run.started.append(node)
    )
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("instep._cli.server.process.set_up_logging", lambda *_: None)
    monkeypatch.setattr("instep_workers.hardware.devices.gpu_obstacle", lambda: "there is no GPU")
    return run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.support.models import save_random_model

    return save_random_model(tmp_path_factory.mktemp("model"))


def assert_one_line(run, result, *words):
    status, stdout, stderr = result
    (line,) = stderr.splitlines()
    assert status != 0
    assert stdout == ""
    assert line.startswith("instep: error: ")
    assert all(word in line for word in words), line
    assert run.started == []


SETTINGS = {
    "workers": 3,
    "threads": 2,
    "host": "localhost",
    "http-port": 0,
    "grpc-port": 0,
    "quantize": "q8_0",
    "cache-tokens": 4096,
    "max-context": 512,
    "dtype": "float32",
    "served-model-name": "mine",
    "drain-timeout": 1.5,
    "snapshot-memory": "64MiB",
    "encoder-cache-memory": "1.5 kB",
    "image-hosts": "a.example, b.example:81",
    "draft": "ngram",
    "draft-tokens": 4,
    "draft-layers": "2,16,29",
    "infill-window": 256,
    "context-store": "redis://127.0.0.1:1/0",
    "max-contexts": 7,
    "context-memory": "1Gi",
    "context-idle-timeout": 60,
    "routers": 2,
    "routing": "round-robin",
    "stall-timeout": 7,
    "placement-timeout": 8,
    "client-timeout": 9,
    "max-queued-requests": 10,
    "api-key": "a-key-for-callers",
    "admin-key": "a-key-for-operators",
    "allowed-hosts": "llm.example, *.corp.example",
    "allowed-origins": "https://a.example,http://localhost:3000",
    "log-format": "json",
    "device": "cpu",
    "gpu-memory-fraction": 0.5,
    "tensor-parallel": 2,
    "pipeline-parallel": 2,
    "max-running": 11,
}


def test_flags_and_variables_give_the_same_cluster(run, model):
    run("serve", model, *(f"--{name}={value}" for name, value in SETTINGS.items()))
    variables = {"INSTEP_" + name.upper().replace("-", "_"): SETTINGS[name] for name in SETTINGS}
    run("serve", INSTEP_MODEL=model, **variables)

    by_flags, by_variables = run.started
    engine, router = by_flags.engine, by_flags.router
    assert by_flags == by_variables
    assert (by_flags.workers, engine.host_workers, by_flags.drain_timeout) == (3, 3, 1.5)
    assert (engine.threads, engine.quantize, engine.dtype) == (2, "q8_0", "float32")
    assert (engine.cache_tokens, engine.max_context, engine.max_running) == (4096, 512, 11)
    assert (router.host, router.http_port, router.model_name) == ("localhost", 0, "mine")
    assert (engine.snapshot_memory, engine.encoder_cache_memory) == (64 * 2**20, 1500)
    assert (engine.draft, engine.draft_tokens, engine.draft_layers) == ("ngram", 4, (2, 16, 29))
    assert (router.image_hosts, router.infill_window) == (("a.example", "b.example:81"), 256)
    assert (router.context_store, router.max_contexts) == (SETTINGS["context-store"], 7)
    assert (router.context_memory, router.context_idle_timeout) == (2**30, 60)
    assert (by_flags.routers, by_flags.placement_timeout, by_flags.log_format) == (2, 8, "json")
    assert (router.routing, router.stall_timeout, router.client_timeout) == ("round-robin", 7, 9)
    assert (router.max_jobs_per_worker, engine.gpu_memory_fraction, engine.ranks) == (10, 0.5, 4)
    assert router.access == read_access(
        api_key=SETTINGS["api-key"],
        admin_key=SETTINGS["admin-key"],
        allowed_hosts=["llm.example", "*.corp.example"],
        allowed_origins=["https://a.example", "http://localhost:3000"],
    )


@pytest.mark.parametrize(
    ("theirs", "ours", "value"),
    [
        ("--port", "--http-port", 8123),
        ("--max-model-len", "--max-context", 512),
        ("--max-num-seqs", "--max-running", 3),
        ("--tensor-parallel-size", "--tensor-parallel", 2),
        ("--pipeline-parallel-size", "--pipeline-parallel", 2),
        ("--gpu-memory-utilization", "--gpu-memory-fraction", 0.5),
    ],
)
def test_vllms_spelling_gives_the_same_cluster(run, model, monkeypatch, theirs, ours, value):
    monkeypatch.setattr("instep._cli.server.serve.check_ports", lambda *_: None)
    for flags in ([], [ours, value], [theirs, value], [ours, 1 + (value > 1), theirs, value]):
        run("serve", model, *flags)
    default, by_ours, by_theirs, by_both = run.started
    assert by_theirs == by_ours == by_both != default


def test_an_alias_has_no_variable(run, model, monkeypatch):
    monkeypatch.setattr("instep._cli.server.serve.check_ports", lambda *_: None)
    run("serve", model, INSTEP_PORT=1234)
    assert run.started[0].router.http_port == 8000


def test_a_repeated_list_keeps_every_value(run, model, tmp_path):
    for name in "cdgh":
        (tmp_path / name).write_text(name)
    repeated = {
        "--served-model-name": ["my model", "b,c"],
        "--image-hosts": ["a.example", "b.example"],
        "--draft-layers": ["2", "16,29"],
        "--api-key": ["a", "b"],
        "--api-key-file": [tmp_path / "c", tmp_path / "d"],
        "--admin-key": ["e", "f"],
        "--admin-key-file": [tmp_path / "g", tmp_path / "h"],
        "--allowed-hosts": ["a.example", "b.example"],
        "--allowed-origins": ["https://a.example", "https://b.example"],
    }
    flags = [f"{flag}={value}" for flag, values in repeated.items() for value in values]
    run("serve", model, *FREE_PORTS, "--draft=ngram", *flags)

    (config,) = run.started
    router, access = config.router, config.router.access
    assert router.model_names == ("my model", "b,c")
    assert router.image_hosts == access.sites.hosts == ("a.example", "b.example")
    assert config.engine.draft_layers == (2, 16, 29)
    assert set(access.api_keys) == set(read_access(api_key="a,b,c,d").api_keys)
    assert set(access.admin_keys) == set(read_access(admin_key="e,f,g,h").admin_keys)
    assert [origin.host for origin in access.sites.origins] == ["a.example", "b.example"]


def test_the_variable_of_a_repeatable_flag_is_one_value(run, model, tmp_path):
    (file := tmp_path / "my keys").write_text("a")
    access = read_access(api_key="a")
    run("serve", model, *FREE_PORTS, INSTEP_SERVED_MODEL_NAME="my model", INSTEP_API_KEY_FILE=file)
    router = run.started.pop().router
    assert (router.model_names, router.access) == (("my model",), access)

    result = run("serve", model, *FREE_PORTS, INSTEP_API_KEY="two words")
    assert_one_line(run, result, "--api-key")
    assert "words" not in result[2]


def test_an_empty_key_is_refused_beside_a_good_one(run, model):
    assert_one_line(run, run("serve", model, "--api-key=a", "--api-key="), "--api-key")


@pytest.mark.parametrize(
    "command",
    [
        "serve ./model --host",
        "serve ./model --draft",
        "serve ./model --tls-cert",
        "run ./model --input",
        "bench http://127.0.0.1:1 --prompts",
        "train-drafter ./model --prompts",
        "chat --system",
        "status --api-key",
    ],
)
def test_a_second_value_is_refused_where_one_would_be_dropped(run, command):
    *start, flag = command.split()
    assert_one_line(run, run(*start, flag, "a", f"{flag}=b"), flag, "2 times")


def test_the_defaults_are_those_of_the_configurations(run, model):
    run("serve", model, *FREE_PORTS)
    name = str(model)
    assert run.started[0].engine == EngineConfig(model=name, device="cpu")
    assert run.started[0].router == RouterConfig(
        model=name, served_model_name=name, http_port=0, grpc_port=0
    )


def test_actors_get_absolute_paths(run, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    template = f"{model.name}/config.json"
    run("serve", model, *FREE_PORTS, "--draft", f"./{model.name}", "--chat-template", template)
    assert run.started[0].engine.draft == str(model)
    assert run.started[0].router.chat_template == str(model / "config.json")


@pytest.mark.parametrize("flag", ["--draft", "--chat-template", "--mmproj", "--image-hosts"])
def test_a_value_that_names_nothing_is_one_line(run, model, flag):
    assert_one_line(run, run("serve", model, *FREE_PORTS, flag, "./absent"), flag)


@pytest.mark.parametrize(
    ("data", "word"), [(b" \n", "empty"), ("{{ a }}".encode("utf-16"), "UTF-8")]
)
def test_an_unreadable_template_is_refused_before_ray_starts(run, model, tmp_path, data, word):
    path = tmp_path / "chat.jinja"
    path.write_bytes(data)
    assert_one_line(run, run("serve", model, *FREE_PORTS, "--chat-template", path), word)


def test_a_flag_beats_its_variable(run, model):
    run("serve", model, *FREE_PORTS, "--workers", 2, INSTEP_WORKERS=5)
    assert run.started[0].workers == 2


def test_defaults_hold_beside_kubernetes_service_links(run, model, monkeypatch):
    monkeypatch.setattr("instep._cli.server.serve.check_ports", lambda *_: None)
    run("serve", model, INSTEP_PORT="tcp://10.0.0.1:80", INSTEP_GRPC_PORT="tcp://10.0.0.1:81")

    router = run.started[0].router
    assert (router.host, router.http_port, router.grpc_port) == ("127.0.0.1", 8000, 50051)
    assert router.model_name == str(model)


@pytest.mark.parametrize(
    "flag",
    [
        "--workers=0",
        "--threads=many",
        "--http-port=70000",
        "--quantize=q4",
        "--dtype=int3",
        "--cache-tokens=-1",
        "--max-context=0",
        "--drain-timeout=nan",
        "--drain-timeout=inf",
        "--served-model-name=",
        "--host=",
        "--snapshot-memory=lots",
        "--encoder-cache-memory=-1",
        "--context-memory=",
        "--draft-tokens=17",
        "--draft-tokens=2",
        "--draft-layers=a,b",
        "--infill-window=63",
        "--wrokers=2",
        "--role=router",
        "--routers=33",
        "--min-workers=2",
        "--node-ip=127.0.0.1",
        "--node-ip=0.0.0.0",
        "--ray-address=ray://head:10001",
        "--ray-address=head",
        "--stall-timeout=0",
        "--gpu-memory-fraction=0",
        "--gpu-memory-fraction=nan",
        "--tensor-parallel=0",
        "--max-running=0",
        "--max-num-seqs=0",
        "--max-model-len=1",
        "--gpu-memory-utilization=90",
        "--port=70000",
        "--tls-cert=alone.pem",
        "--allowed-hosts=https://llm.example",
        "--allowed-origins=app.example",
        "--allowed-origins=https://app.example/chat",
    ],
)
def test_a_bad_flag_is_one_line(run, flag):
    assert_one_line(run, run("serve", "./model", flag), flag.split("=")[0])


def test_a_bad_variable_is_named(run):
    assert_one_line(run, run("serve", "./model", INSTEP_WORKERS="two"), "INSTEP_WORKERS", "two")


def test_no_model_is_one_line(run):
    assert_one_line(run, run("serve"), "MODEL")


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port"])
def test_a_busy_port_is_one_line(run, flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        assert_one_line(run, run("serve", "./model", *FREE_PORTS, flag, port), port, flag)


def test_one_port_for_both_frontends_is_one_line(run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    assert_one_line(run, run("serve", "./model", "--http-port", port, "--grpc-port", port), port)


def test_a_missing_model_is_one_line(run, tmp_path):
    assert_one_line(run, run("serve", tmp_path / "absent", *FREE_PORTS), "absent")


def test_an_unsupported_model_is_one_line(run, tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, stdout, stderr = run("serve", tmp_path, *FREE_PORTS)
    assert_one_line(run, (status, stdout, stderr.lower()), "gpt2")


def test_a_damaged_model_is_one_line(run, model, tmp_path):
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    (tmp_path / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:9000])
    assert_one_line(run, run("serve", tmp_path, *FREE_PORTS), "model.safetensors")


def test_version_and_help(run):
    assert run("--version") == (0, f"instep {instep.__version__}\n", "")
    status, stdout, _ = run()
    assert status == 0
    assert all(
        command in stdout for command in ("serve", "chat", "status", "node", "drain", "scale")
    )


@pytest.mark.parametrize(
    ("imports", "unwanted"),
    [
        ("instep._cli", {"ray", "httpx", "huggingface_hub", "torch", "transformers"}),
        (
            "instep_cluster.supervision.supervisor, instep_core.checkpoint.model_files, "
            "instep_workers.models.registry",
            {"torch", "transformers", "fastapi"},
        ),
    ],
)
def test_the_command_line_and_the_driver_import_nothing_slow(imports, unwanted):
    command = [sys.executable, "-c", f"import sys, {imports}; print(*sys.modules)"]
    modules = subprocess.check_output(command, env=environment(), text=True).split()
    assert "instep_core.errors" in modules
    assert unwanted.isdisjoint(modules)


def test_weights_must_fit_once_for_each_worker(run, model, monkeypatch):
    size = (model / "model.safetensors").stat().st_size
    monkeypatch.setattr("instep_workers.hardware.host.free_memory", lambda: 2 * size)
    result = run("serve", model, *FREE_PORTS, "--workers", 3)
    assert_one_line(run, result, "for 3 workers", "lower --workers")
    assert run("serve", model, *FREE_PORTS, "--workers", 2)[0] == 0
    assert [config.workers for config in run.started] == [2]


JOIN = ("--ray-address", "127.0.0.1:1")


def test_prefill_workers_have_a_layout_of_their_own_and_a_share_of_the_machine(run, model):
    flags = ("--pipeline-parallel", 2, "--prefill-workers", 2, "--prefill-tensor-parallel", 2)
    run("serve", model, *FREE_PORTS, *flags)
    run("serve", model, *JOIN, "--role", "prefill")

    mixed, prefill = run.started
    assert (mixed.engine.ranks, mixed.prefill_pool.engine.ranks) == (2, 4)
    assert mixed.engine.host_workers == mixed.prefill_pool.engine.host_workers == 3
    assert mixed.engine.has_peers
    assert [c.prefill_only for c in (mixed, mixed.prefill_pool, prefill)] == [False, True, True]
    assert prefill.workers_are_local and prefill.namespace == mixed.namespace


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (("--min-workers", 3, "--max-workers", 2), "--min-workers: 3 is more than"),
        (("--workers", 3, "--max-workers", 2), "--workers: 3 is more than"),
        (("--workers", 1, "--min-workers", 2, "--max-workers", 3), "--workers: 1 is less than"),
        (("--role", "router", "--workers", 2, *JOIN), "--workers"),
        (("--role", "worker", "--routers", 2, *JOIN), "--routers"),
        (("--role", "router", "--node-group", "a", *JOIN), "--node-group"),
        (("--node-group", "a"), "--node-group: it needs --ray-address"),
        (("--role", "router", "--prefill-workers", 1, *JOIN), "--role router runs none"),
        (("--role", "prefill", "--prefill-workers", 1, *JOIN), "--workers gives their number"),
        (("--prefill-tensor-parallel", 2), "it needs --prefill-workers"),
        (("--prefill-threshold", 100), "it needs --prefill-workers"),
        (("--http-port", 65535, "--routers", 2), "--routers"),
        (("--node-ip", "192.0.2.1", *JOIN), "--node-ip"),
    ],
)
def test_flags_that_do_not_go_together_are_one_line(run, flags, word):
    assert_one_line(run, run("serve", "./model", *flags), word)


def test_scaling_with_load_divides_the_machine_for_the_most_workers(run, model):
    run("serve", model, *FREE_PORTS, "--min-workers", 2, "--max-workers", 5)
    (config,) = run.started
    assert (config.workers, config.autoscale, config.engine.host_workers) == (2, (2, 5), 5)


def test_more_ranks_than_gpus_is_one_line(run, model, monkeypatch):
    monkeypatch.setattr("instep_workers.hardware.devices.gpu_obstacle", lambda: None)
    monkeypatch.setattr("instep_workers.hardware.devices.gpu_count", lambda: 3)
    result = run("serve", model, *FREE_PORTS, "--workers", 2, "--tensor-parallel", 2)
    assert_one_line(run, result, "need 4 GPUs", "has 3")


def test_other_machines_get_the_hub_name_and_the_commit_that_the_router_reads(run):
    from tests.support.models import REAL_MODEL

    run("serve", REAL_MODEL, *FREE_PORTS, *JOIN)
    (config,) = run.started
    assert (config.engine.model, config.engine.device) == (REAL_MODEL, "auto")
    assert config.router.model.endswith(f"/snapshots/{config.engine.revision}")


def test_routers_share_a_namespace_only_with_workers_of_their_model(run, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    for role, folder in (("router", model), ("worker", model), ("worker", other)):
        run("serve", folder, *FREE_PORTS, *JOIN, "--role", role)
    router, worker, stranger = (config.namespace for config in run.started)
    assert router == worker != stranger


def test_a_head_lends_nothing_and_a_node_its_cores(run, monkeypatch):
    monkeypatch.setattr("instep_workers.hardware.host.usable_cores", lambda: 6)
    run("node", "--head", "--port", 0)
    run("node", *JOIN)
    assert [(node.head, node.cpus) for node in run.started] == [(None, 0), (JOIN[1], 6)]


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ((), "--head"),
        (("--head", *JOIN), "--head"),
        (("--port", 1, *JOIN), "--port"),
        (("--head", "--ray-redis", "http://:hunter2@host"), "--ray-redis"),
        (("--head", "--ray-redis", "redis://:hunter2@host/3"), "database 0"),
        (("--head", "--ray-redis", "redis://:hunter2@host:port"), "--ray-redis"),
    ],
)
def test_a_bad_node_is_one_line_without_the_password(run, flags, word):
    result = run("node", *flags)
    assert_one_line(run, result, word)
    assert "hunter2" not in result[2]
