"""Whole models through the Triton kernels: as the CPU answers, and unchanged by graphs."""

from dataclasses import replace

import pytest
import torch

from instep_core.config import EngineConfig
from instep_kernels.gpu import program
from instep_kernels.gpu.backend import GpuBackend
from instep_workers.check.driver import GREEDY, Driver
from instep_workers.check.models.text import random_prompt, save_model
from instep_workers.loading.load import load_model
from instep_workers.startup import memory_profile
from instep_workers.startup.build import build_engine
from tests.support.engines import fresh_engine

NOISY = replace(GREEDY, temperature=1.0, seed=5, max_tokens=4)
# The first crosses a page while it answers, and the last ends early.
REQUESTS = [
    (random_prompt(14), NOISY),
    (random_prompt(3, seed=1), replace(GREEDY, max_tokens=4)),
    (random_prompt(2, seed=2), replace(NOISY, max_tokens=3, top_k=5)),
    (random_prompt(2, seed=3), replace(GREEDY, max_tokens=2)),
]
MODELS = {
    "dense": ("llama", {"num_hidden_layers": 1}, "auto"),
    "q8_0-cache": ("llama", {"num_hidden_layers": 1}, "q8_0"),
    "sinks": ("gpt_oss", {"num_hidden_layers": 1, "sliding_window": 9}, "auto"),
    "latent": ("deepseek_v3", {"num_hidden_layers": 1, "first_k_dense_replace": 0}, "auto"),
    "glm": ("glm4_moe", {"num_hidden_layers": 1, "first_k_dense_replace": 0}, "auto"),
    "hybrid": ("nemotron_h", {"hybrid_override_pattern": "M*E"}, "auto"),
}


class PoisonedBackend(GpuBackend):
    def reserve(self, rows, row_bytes):
        """NaN, in every type."""
        return super().reserve(rows, row_bytes).fill_(255)


def answer_together(driver):
    ids = [driver.submit(*request) for request in REQUESTS]
    driver.finish()
    return [driver.answers[job_id] for job_id in ids]


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_answers_as_on_the_cpu_whatever_the_padding(tmp_path, monkeypatch, device, kind):
    family, smaller, kv_dtype = MODELS[kind]
    model = save_model(tmp_path, family, **smaller)
    config = EngineConfig(
        model=str(model), cache_tokens=256, max_context=64, snapshot_memory=0, kv_dtype=kv_dtype
    )
    backend = PoisonedBackend(torch.device(device))
    loaded = load_model(config, backend)
    # The warm-up alone would take the interpreter longer than this test.
    monkeypatch.setattr(memory_profile, "cache_room", lambda *_: 2**24)
    monkeypatch.setattr(program, "common_shapes", lambda **_: [])

    answers = answer_together(Driver(build_engine(loaded, backend, config)[0]))
    on_cpu = answer_together(fresh_engine(model, kv_dtype=kv_dtype))
    for ours, theirs in zip(answers, on_cpu, strict=True):
        assert (ours.error, ours.tokens) == (None, theirs.tokens)
        found, wanted = ([score.logprob for score in a.scores] for a in (ours, theirs))
        assert found == pytest.approx(wanted, abs=0.01)
    # Four spans, and then three in the same graph.
    assert backend.gpu.replays == 1

    monkeypatch.setattr(program, "graph_shape", lambda own: None)
    chunked = Driver(build_engine(loaded, backend, replace(config, step_tokens=11))[0])
    assert [answer.bits for answer in answer_together(chunked)] == [a.bits for a in answers]
    assert backend.gpu.replays == 1
