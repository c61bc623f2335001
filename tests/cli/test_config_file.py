"""`instep serve` with several models: the file, and how they share a machine."""

from dataclasses import replace

import pytest
import typer

from instep._cli.server import shares
from instep._cli.server.models import server_config
from instep_cluster.config import NoRoomError
from instep_core.errors import ConfigError

GOOD = """\
http-port: 9000
max_context: 512
threads: 3
models:
  - model: owner/chat
    served-model-name: [chat, default]
    revision: 0123456
    workers: 2
    max-model-len: 256
    kv-host-memory: 2MiB
  - owner/small  # A comment, é
"""


@pytest.fixture
def read(tmp_path):
    def read(text, only=(), encoding="utf-8", **flags):
        (tmp_path / "m.yaml").write_bytes(text.encode(encoding))
        return server_config([], tmp_path / "m.yaml", only, flags).models

    return read


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_models_settings_override_flags_and_those_the_top_level(read, encoding, newline):
    chat, small = read(GOOD.replace("\n", newline), encoding=encoding, max_context=1024)
    assert chat.router.model_names == ("chat", "default")
    assert (chat.engine.revision, chat.engine.kv_host_memory) == ("0123456", 2**21)
    assert [(m.workers, m.engine.max_context, m.engine.threads) for m in (chat, small)] == [
        (2, 256, 3),
        (1, 1024, 3),
    ]
    assert (chat.router.http_port, small.router.model_name) == (9000, "owner/small")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("models: [", "line 1: this is not YAML"),
        ("[" * 5000, "nested too deeply"),
        ("\0", "not YAML text"),
        ("#" * 2**20 + "\n", "larger than the limit"),
        ("- a", "line 1: expected settings"),
        ("models: []", "expected a list of models"),
        ("model: a", "belongs in an item"),
        ("modles: [a]", "no setting 'modles'. Did you mean models?"),
        ("models:\n- workers: 2", "line 2: `model` is missing"),
        (
            "models:\n- model: a\n  wokers: 2",
            "line 3: there is no setting 'wokers'. Did you mean workers?",
        ),
        (
            "models:\n- model: a\n  workers: 0",
            "line 3: workers: '0' is not a whole number from 1 to 256",
        ),
        ("models:\n- model: a\n  workers: [1, 2]", "has 2 values"),
        ("models:\n- model: a\n  workers:", "workers has no value"),
        ("models:\n- model: a\n  draft: {a: b}", "draft is a list or a mapping"),
        ("models:\n- model: a\n  dtype: half", "'half' is not one of auto, float32"),
        ("models:\n- model: a\n  stall-timeout: nan", "not a number of seconds"),
        ("models:\n- model: a\n  port: 1", "port is for the whole server"),
        (
            "models:\n- model: a\n  max-context: 8\n  max_model_len: 9",
            "line 4: 'max_model_len' is given twice",
        ),
        ("models:\n- model: a\n  draft-tokens: 2", "model 'a': --draft-tokens: it needs --draft"),
        ("models: [a, a]", "have the name 'a'"),
        ("models: [a, {model: b, lora: a=x}]", "have the name 'a'"),
        ("revision: r\nmodels: [a, b]", "--revision describes one model"),
        (f"models: {list(range(65))}", "the limit is 64"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_says_what_is_wrong_and_where(read, text, message):
    with pytest.raises(ConfigError) as raised:
        read(text)
    assert message in str(raised.value)


def test_a_file_is_not_given_beside_a_model_and_must_exist(tmp_path):
    with pytest.raises(ConfigError, match="given beside --config"):
        server_config(["a"], tmp_path / "m.yaml", (), {})
    with pytest.raises(ConfigError, match=r"Cannot read --config .*No such file"):
        server_config([], tmp_path / "m.yaml", (), {})


def test_routers_pair_with_workers_that_read_the_file_or_name_the_model(read):
    shared = {"ray_address": "127.0.0.1:1"}
    chat, small = read(GOOD, role="router", **shared)
    [alone] = read(GOOD, only=["default"], role="worker", **shared)
    plain = server_config(["owner/small"], None, (), shared | {"role": "worker"})
    assert (alone.namespace, alone.workers) == (chat.namespace, 2)
    assert plain.namespace == small.namespace != chat.namespace
    with pytest.raises(typer.BadParameter, match="'other' is not 'chat' or 'owner/small'"):
        read(GOOD, only=["other"])


def test_one_source_under_two_names_has_workers_apart(read):
    text = "models: [a, {model: a, served-model-name: b, quantize: q8_0}]"
    whole, quantized = read(text)
    assert whole.namespace != quantized.namespace == read(text, only=["b"])[0].namespace


def test_cpu_workers_share_the_cores_and_the_memory_that_weights_leave(read, monkeypatch, tmp_path):
    from instep_workers.hardware import host
    from tests.support.models import copy_tokenizer, save_random_model

    folder = save_random_model(tmp_path / "model", vocab_size=256)
    copy_tokenizer(folder)
    entries = ["workers: 2", "threads: 4", "threads: 1, workers: 200", "tensor-parallel: 2"]
    items = (f"{{model: {folder}, served-model-name: m{i}, {e}}}" for i, e in enumerate(entries))
    models = read(f"device: cpu\nmodels: [{', '.join(items)}]")
    size = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(host, "usable_cores", lambda: 16)
    monkeypatch.setattr(host, "free_memory", lambda: 44 * size)

    divided = shares.divide_machine(models)

    assert [model.failed for model in divided] == [False, False, True, False]
    served = [model.engine for model in divided if not model.failed]
    assert [engine.threads for engine in served] == [3, 4, 3]
    assert [engine.memory_share for engine in served] == [pytest.approx(10 * size, rel=0.05)] * 3


def test_models_that_need_more_gpus_than_there_are_are_refused(read):
    models = [replace(model, local_gpus=2) for model in read(GOOD)]
    with pytest.raises(NoRoomError, match=r"need 3 GPUs \(2 for 'chat', 1 for 'owner/small'\)"):
        shares.check_gpus(models)
