"""Real replies, streams and errors fit their schemas, and have no key that those lack."""

import pytest

from instep_core.errors import InstepError
from instep_core.kv_messages import SourceLoad
from instep_workers.check.models.adapters import write_adapter
from instep_workers.check.models.pooling import save_pooling_model
from tests.support.answers import call, thought
from tests.support.control import RecordedControl
from tests.support.fake_worker import serve
from tests.support.infill import save_infill_model
from tests.support.local import serve_local

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"name": "add", "parameters": {"type": "object"}}
SCORED = {"prompt_logprobs": 1, "return_token_ids": True, "stream_options": {"include_usage": True}}
GENERATING = {
    "/v1/chat/completions": SCORED
    | {"messages": HI, "tools": [{"function": TOOL}], "logprobs": True, "top_logprobs": 1},
    "/v1/completions": SCORED | {"prompt": "Hi you", "logprobs": 1, "echo": True, "max_tokens": 4},
    "/completion": {"prompt": "Hi", "n_probs": 1, "n_predict": 3, "n_cmpl": 2},
    "/v1/messages": {
        "messages": HI,
        "max_tokens": 99,
        "tools": [{"name": "add", "input_schema": {"type": "object"}}],
    },
    "/v1/responses": {
        "input": "Hi",
        "tools": [{"type": "function", **TOOL}],
        "top_logprobs": 1,
        "include": ["reasoning.encrypted_content"],
    },
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
def test_answers(api, path, stream):
    api.script.say(thought("Hm.") + "Yes." + call("add", a=1))
    api.script.worker.tokens_per_report = 8
    assert api("POST", path, GENERATING[path] | {"stream": stream})


@pytest.mark.parametrize("path", GENERATING)
def test_failures_before_and_in_a_stream(api, path, monkeypatch):
    monkeypatch.setattr(api.script.worker, "error", InstepError("It broke."))
    api("POST", path, GENERATING[path], 500)
    api("POST", path, GENERATING[path] | {"model": "absent"}, 404)
    events = api("POST", path, GENERATING[path] | {"stream": True})
    assert any("error" in event for event in events)


def test_a_server_with_no_worker(describe):
    with serve(served_model_name="small") as served, describe(served) as api:
        served.call(served.server.router.pool.expect, "w0")
        assert api("GET", "/v1/cluster")["workers"][0]["state"] == "starting"
        api("GET", "/v1/models")
        api("GET", "/health", None, 503)
        api("POST", "/v1/messages", GENERATING["/v1/messages"], 503)


def test_the_routes_that_describe_and_administer(api):
    api.script.worker.totals = {"sources": (SourceLoad(source="host"),)}
    api("POST", "/v1/completions", {"prompt": "Hi"})
    assert api("GET", "/v1/cluster")["workers"][0]["sources"]
    for path in ("/", "/health", "/live", "/metrics", "/version", "/tokenizer_info"):
        api("GET", path)
    for path in ("/v1/models", "/v1/models/small"):
        assert api("GET", path) != api("GET", path, **{"anthropic-version": "2023-06-01"})
    api("POST", "/detokenize", {"tokens": api("POST", "/tokenize", {"messages": HI})["tokens"]})
    api("POST", "/v1/messages/count_tokens", {"messages": HI, "system": "Be brief."})
    api.served.server.router.control = RecordedControl()
    api("POST", "/v1/cluster/drain", {"worker": "w0"})
    api("POST", "/v1/cluster/scale", {"workers": 2})
    api("POST", "/v1/cache/reset")


def test_contexts_and_stored_responses(api):
    context = f"/v1/contexts/{api('POST', '/v1/contexts')['id']}"
    api("POST", f"{context}/append", {"text": "Hi you"})
    api("POST", f"{context}/generate")
    api("POST", f"{context}/generate", {"stream": True})
    api("GET", context)
    api("POST", f"{context}/truncate", {"length": 1})
    api("POST", f"{context}/fork")
    api("POST", f"{context}/reset", {"expected_length": 9}, 409)
    api("POST", f"{context}/reset")
    api("DELETE", context)

    response = f"/v1/responses/{api('POST', '/v1/responses', {'input': 'Hi'})['id']}"
    api("POST", "/v1/responses/input_tokens", {"input": api("GET", response)["output"] + HI})
    api("GET", f"{response}/input_items")
    api("DELETE", response)


def test_infill_adapters_and_weights(describe, tmp_path_factory):
    model = save_infill_model(tmp_path_factory.mktemp("model"))
    adapter = write_adapter(model, tmp_path_factory.mktemp("adapter"), 0)
    with serve_local(model) as served, describe(served) as api:
        api("POST", "/infill", {"input_prefix": "a", "input_suffix": "b", "n_predict": 2})
        api("POST", "/v1/load_lora_adapter", {"lora_name": "sql", "lora_path": str(adapter)})
        api("POST", "/v1/unload_lora_adapter", {"lora_name": "sql"})
        served.server.router.control = RecordedControl()
        api("POST", "/v1/cluster/weights", {"source": str(model)})


def test_embeddings_and_rankings(describe, tmp_path_factory):
    def served_model(name):
        return serve_local(save_pooling_model(tmp_path_factory.mktemp(name), name))

    with served_model("bert") as served, describe(served) as api:
        api("POST", "/v1/embeddings", {"input": ["a", {"text": "b"}], "truncate": True})
        api("POST", "/v1/embeddings", {"input": "a", "embedding_type": "base64"})
        api("POST", "/v1/embed", {"texts": ["a"]})
        api("POST", "/v2/embed", {"texts": ["a"], "embedding_types": ["float", "base64"]})
    with served_model("bert-reranker") as served, describe(served) as api:
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            api("POST", path, {"query": "a", "documents": ["b", {"text": "c"}], "top_k": 1})
