import asyncio
import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import perplexity
from benchmarks.programs import instep_server, llama_server
from benchmarks.servers import RunningServer
from benchmarks.workloads import source_text
from instep._bench.client import BenchClient
from instep._bench.endpoint import Endpoint, Response
from tests.support.local import serve_local
from tests.support.models import save_random_model


def test_the_second_half_of_each_chunk_is_scored_as_transformers_does(tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "CHUNK_TOKENS", 16)
    model, text = save_random_model(tmp_path), source_text(1000)
    engine = {"cache_tokens": 512, "threads": 1}
    with serve_local(model, engine=engine) as served, asyncio.Runner() as runner:
        client = BenchClient(Endpoint(served.url), "")
        live = RunningServer(instep_server(str(model), None, None), 0, client, 0.0)
        tokens = runner.run(live.tokenize(text))
        measured = runner.run(perplexity.score(live, text))
        runner.run(client.endpoint.close())

    chunks = torch.tensor(tokens[:64]).view(4, 16)
    labels = chunks.where(torch.arange(16) > 8, -100)
    loss = AutoModelForCausalLM.from_pretrained(model)(chunks, labels=labels).loss.item()
    assert measured == pytest.approx(math.exp(loss), rel=1e-3)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("sys.exit('Final estimate: PPL = 8.7543 +/- 0.9')", 8.7543),
        ("sys.exit('no model')", "llama-perplexity exited with status 1: no model"),
        (None, "its server cannot score a prompt, and llama-perplexity is not beside it."),
    ],
)
def test_llama_cpp_is_scored_by_the_tool_beside_its_server(tmp_path, script, expected):
    if script:
        (tmp_path / "llama-perplexity").write_text(f"#!{sys.executable}\nimport sys\n{script}")
        (tmp_path / "llama-perplexity").chmod(0o755)
    settings = {"slots": 1, "flash_attention": "on", "slot_tokens": 512, "threads": 1}
    server = llama_server(tmp_path / "llama-server", Path("m.gguf"), **settings)
    assert asyncio.run(perplexity.measure_perplexity(server)) == expected


def test_each_chunk_starts_with_the_begin_token_if_the_model_has_one(monkeypatch):
    monkeypatch.setattr(perplexity, "CHUNK_TOKENS", 4)
    prompts = []

    async def send(route, body):
        if route == "/tokenize":
            reply = {"tokens": [99] * body["add_special_tokens"] + list(range(1, 20))}
        else:
            prompts.append(body["prompt"])
            reply = {"choices": [{"logprobs": {"token_logprobs": [None, -9, -9, -1, -9]}}]}
        return Response(0, 200, [(0, json.dumps(reply).encode())])

    client = BenchClient(SimpleNamespace(send=send), "")
    live = RunningServer(instep_server("model", None, None), 0, client, 0.0)
    assert asyncio.run(perplexity.score(live, "text")) == pytest.approx(math.e)
    assert prompts == [[99, 1, 2, 3], [99, 5, 6, 7], [99, 9, 10, 11], [99, 13, 14, 15]]
