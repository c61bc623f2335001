"""Adapters on every API, with a real worker."""

import asyncio
import json
import shutil

import pytest
from typer.testing import CliRunner

import instep
from instep._cli import app
from instep_core.errors import ConfigError
from instep_router.access.config import read_access
from instep_router.contexts import format
from instep_router.contexts.context import StoredContext
from instep_router.contexts.models import ContextModels
from instep_workers.check.models.adapters import write_adapter
from instep_workers.check.models.pooling import save_pooling_model
from tests.support.adapters import PullingWorker, listed, load, unload
from tests.support.contexts import CONTEXTS, ContextClient, ok, refusal
from tests.support.fake_worker import serve
from tests.support.local import serve_local
from tests.support.models import save_random_model
from tests.support.router_client import HELLO, RouterClient

PROMPT = list(range(1000, 1040))
OPTIONS = {"max_tokens": 6, "seed": 1, "temperature": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(model, sources):
    with serve_local(model, served_model_name="base", lora=(f"sql={sources[0]}",)) as served:
        yield served


@pytest.fixture
def http(served):
    with ContextClient(served) as client:
        yield client


@pytest.fixture
def grpc(served):
    with instep.Client(served.grpc_target) as client:
        yield client


def answer(http, name):
    reply = ok(http.complete(PROMPT, model=name, logprobs=0, **OPTIONS))
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 6}),
        ("/v1/completions", {"prompt": "def f(", "suffix": "):", "max_tokens": 6}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 6}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 6}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 6}),
        ("/infill", {"input_prefix": "def f(", "input_suffix": "):", "n_predict": 6}),
    ],
)
def test_model_chooses_the_adapter(http, path, body):
    def text(reply):
        [part] = reply.get("choices") or reply.get("output") or [reply]
        return part.get("text") or part.get("message") or part["content"]

    body = body | {"temperature": 0}
    base, adapted = (ok(http.post(path, json=body | {"model": name})) for name in ("base", "sql"))
    assert (base["model"], adapted["model"]) == ("base", "sql")
    assert adapted["system_fingerprint"] == listed(http)["sql"] != base["system_fingerprint"]
    assert text(adapted) != text(base)


def test_it_is_listed_with_its_parent(http, grpc):
    models = [(model.id, model.parent) for model in http.openai.models.list()]
    assert models == [("base", None), ("sql", "base")]
    assert [(model.name, model.parent) for model in grpc.models()] == models
    assert ok(http.get("/v1/models/sql"))["system_fingerprint"] == listed(http)["sql"]
    anthropic = ok(http.get("/v1/models", headers={"anthropic-version": "2023-06-01"}))
    assert anthropic["last_id"] == "sql"
    assert "'base' or 'sql'" in refusal(http.complete(model="sq"), 404)


def test_a_context_keeps_its_adapter_and_a_call_may_name_another(http):
    name = http.create(tokens=PROMPT, model="sql", cache_salt="context")

    def generate(**model):
        reply = http.do(name, "generate", logprobs=0, **OPTIONS, **model)
        http.do(name, "truncate", length=len(PROMPT))
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    assert generate() == answer(http, "sql")[0]
    assert ok(http.get(f"{CONTEXTS}/{name}"))["cached_tokens"] >= 32
    assert generate(model="base") == answer(http, "base")[0]


def test_a_context_says_that_its_adapter_is_gone(http, sources):
    ok(load(http, "brief", sources[1]))
    name = http.create(tokens=PROMPT, model="brief")
    ok(unload(http, "brief"))
    assert "set model to 'base'" in refusal(http.call(name, "generate"), 404)
    http.do(name, "generate", model="base", max_tokens=1)


def test_caches_and_fingerprints_go_by_content_and_never_by_name(http, sources):
    ok(http.post("/v1/cache/reset"))
    first = ok(load(http, "policy", sources[1]))
    assert ok(load(http, "policy", sources[1]))["id"] == "policy"  # A retry.
    cold, cached = answer(http, "policy")
    assert cached == 0

    ok(load(http, "policy", sources[2], load_inplace=True))
    other, cached = answer(http, "policy")
    assert cached == 0
    assert other != cold

    assert ok(load(http, "copy", sources[1]))["system_fingerprint"] == first["system_fingerprint"]
    assert answer(http, "copy") == (cold, len(PROMPT) - 1)
    for name in ("policy", "copy"):
        ok(unload(http, name))
    assert "no adapter 'copy'" in refusal(unload(http, "copy"), 404)


def test_bad_loads_are_named_and_the_old_weights_serve_on(http, model, sources, tmp_path):
    before = answer(http, "sql")[0], listed(http)
    cut = shutil.copytree(sources[1], tmp_path / "cut")
    with (cut / "adapter_model.safetensors").open("r+b") as file:
        file.truncate(1000)
    # Only a worker can tell that this one's MLP has another width.
    other = save_random_model(tmp_path / "other", "qwen2", vocab_size=256, intermediate_size=224)
    for source, message in (
        (tmp_path / "absent", "absent"),
        (cut, "cut' is refused"),
        (model, "adapter_config.json"),
        (write_adapter(other, tmp_path / "wide"), "mlp"),
        ("", "lora_path is empty"),
        ("a\0b", "is no path"),
        ("/" + "x" * 300, "is refused"),
    ):
        assert message in refusal(load(http, "sql", source, load_inplace=True), 400)
    for name, message in (("base", "that of a model"), ("a b", "expected up to 128")):
        assert message in refusal(load(http, name, sources[1]), 400)
    assert "'other' is not served" in refusal(load(http, "new", sources[1], model="other"), 404)
    assert (answer(http, "sql")[0], listed(http)) == before


def test_python_gives_the_same_bits_in_process_and_over_grpc(http, grpc, model, sources):
    def logprobs(api, name):
        reply = api.generate(PROMPT, model=name, logprobs=0, **OPTIONS)
        return [each.logprob for each in reply.choices[0].logprobs]

    with instep.LLM(model, threads=1, cache_tokens=1024, lora={"sql": sources[0]}) as llm:
        assert logprobs(llm, "sql") == logprobs(grpc, "sql") == answer(http, "sql")[0]
        loaded = [api.load_adapter("more", sources[1]) for api in (llm, grpc)]
        assert loaded[0].system_fingerprint == loaded[1].system_fingerprint
        assert logprobs(llm, "more") == logprobs(grpc, "more") != logprobs(llm, "sql")
        for api in (llm, grpc):
            with pytest.raises(instep.InvalidRequestError, match="load_inplace"):
                api.load_adapter("more", sources[2])
            api.unload_adapter("more")
            with pytest.raises(instep.InvalidRequestError, match="'more' is not served"):
                logprobs(api, "more")


def test_a_batch_file_names_adapters(http, model, sources, tmp_path):
    body = {"prompt": PROMPT, "logprobs": 0, "model": "sql", **OPTIONS}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    flags = ["--threads", 1, "--cache-tokens", 1024, "--lora", f"sql={sources[0]}"]
    result = CliRunner().invoke(app, list(map(str, ["run", model, *files, *flags])))
    assert result.exit_code == 0, result.output
    [choice] = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["logprobs"]["token_logprobs"] == answer(http, "sql")[0]


def test_only_the_administrator_loads_and_unloads(model, sources):
    access = read_access(api_key="sk-user", admin_key="sk-root")
    with (
        serve(PullingWorker(), model=str(model), access=access) as served,
        RouterClient(served) as http,
        instep.Client(served.grpc_target, api_key="sk-user") as user,
        instep.Client(served.grpc_target, api_key="sk-user", admin_key="sk-root") as admin,
    ):
        admin.load_adapter("sql", sources[0])
        http.headers["authorization"] = "Bearer sk-user"
        for refused in (load(http, "more", sources[1]), unload(http, "sql")):
            assert "administration key" in refusal(refused, 403)
        with pytest.raises(instep.PermissionDeniedError):
            user.load_adapter("more", sources[1])
        with pytest.raises(instep.PermissionDeniedError):
            user.unload_adapter("sql")
        assert list(listed(http)) == ["sql"]
        ok(http.complete(model="sql"))


def test_an_adapter_belongs_to_one_of_several_models(model, sources):
    with (
        serve(PullingWorker(), model=str(model), served_model_name="one", others=["two"]) as served,
        RouterClient(served) as http,
    ):
        second = PullingWorker(engine_id="second")
        served.call(served.server.catalog.routers[1].pool.attach, "w9", second.info, second)
        assert "'one' or 'two'" in refusal(load(http, "sql", sources[0]), 400)
        assert "that of a model" in refusal(load(http, "one", sources[0], model="two"), 400)
        assert ok(load(http, "sql", sources[0], model="two"))["parent"] == "two"
        assert "adapter of 'two'" in refusal(load(http, "sql", sources[0], model="one"), 400)
        assert ok(load(http, "sql", sources[1], load_inplace=True))["parent"] == "two"
        ok(http.complete(model="sql"))
        assert len(second.jobs) == 1
        ok(unload(http, "sql"))


def test_an_embedder_takes_no_adapters_and_no_contexts_from_the_model_beside_it(
    model, sources, tmp_path
):
    embedder = str(save_pooling_model(tmp_path, "bert"))
    with (
        pytest.raises(ConfigError, match=r"--lora sql: .* takes no adapters"),
        serve(model=embedder, lora=(f"sql={sources[0]}",)),
    ):
        pass

    chat = {"served_model_name": "chat", "model": str(model)}
    with serve(model=embedder, others=[chat]) as served, RouterClient(served) as http:
        catalog, worker = served.server.catalog, PullingWorker()
        served.call(catalog.routers[1].pool.attach, "w", worker.info, worker)
        assert ok(load(http, "sql", sources[0]))["parent"] == "chat"
        assert http.get("/metrics").text.count("instep_lora_requests_info{") == 1

        # As a server with one model stored it, before contexts named theirs.
        data = format.dump(StoredContext(), format.vocabulary_digest(catalog.routers[1].tokenizer))
        loading = ContextModels(catalog).load("old", data)
        assert asyncio.run_coroutine_threadsafe(loading, served.loop).result(60).model == "chat"
