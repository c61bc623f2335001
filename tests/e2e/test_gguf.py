"""`instep serve` takes a GGUF file with nothing beside it."""

import numpy as np

from tests.e2e.api import complete
from tests.support.engines import random_prompt
from tests.support.gguf_files import TOKENS, convert, stub_model
from tests.support.models import save_random_model
from tests.support.oracle import load_oracle, oracle_logprobs
from tests.support.server import FREE_PORTS, launch, serve


def test_a_lone_quantised_qwen3_5_is_served_offline(tmp_path):
    shape = {"vocab_size": len(TOKENS), "hidden_size": 96, "linear_value_head_dim": 32}
    source = save_random_model(tmp_path / "source", "qwen3_5", **shape)
    path = convert(source).write(tmp_path / "lone.gguf", "Q8_0")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    prompt = random_prompt(40)
    with serve(path, "--cache-tokens", 512, "--threads", 1, env=offline) as server:
        answer = complete(server, list(prompt), 32)
        chat = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}
        reply = server.http.post("/v1/chat/completions", json=chat).raise_for_status().json()

    expected = oracle_logprobs(load_oracle(source), prompt + answer.tokens)[-32:]
    assert np.abs(answer.logprobs - expected).mean() < 0.1
    # The file's template puts three tokens around a word that its merges make whole.
    assert reply["usage"]["prompt_tokens"] == 4


def test_an_unknown_architecture_is_named_and_ends_the_server(tmp_path):
    model = stub_model("rwkv7").write(tmp_path / "other.gguf")
    with launch(model, "--device", "cpu", *FREE_PORTS) as server:
        assert server.wait_for_exit() != 0
        (line,) = server.output().splitlines()
    assert "architecture 'rwkv7'" in line
