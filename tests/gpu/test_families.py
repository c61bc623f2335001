"""Families that join ops in their own order, which the GPU back end fuses, answer as on the CPU."""

from dataclasses import replace

import pytest
import torch

from instep_core.config import EngineConfig
from instep_kernels.gpu import program
from instep_kernels.gpu.backend import GpuBackend
from instep_workers.check.driver import GREEDY, Driver
from instep_workers.check.models.text import random_prompt, save_model
from instep_workers.check.models.vision import image_prompt, save_vision_weights
from instep_workers.loading.load import load_model
from instep_workers.startup import memory_profile
from instep_workers.startup.build import build_engine
from tests.support.engines import fresh_engine

SHORT = replace(GREEDY, max_tokens=2)
ONE_LAYER = {"num_hidden_layers": 1}
MODELS = {
    "phi3": ONE_LAYER,
    "granite_hybrid": {"num_local_experts": 3, "num_experts_per_tok": 2},
}


@pytest.fixture
def assert_as_on_the_cpu(monkeypatch, device):
    # The warm-up alone would take the interpreter longer than these tests.
    monkeypatch.setattr(memory_profile, "cache_room", lambda *_: 2**24)
    monkeypatch.setattr(program, "common_shapes", lambda **_: [])

    def check(model, prompt, images=()):
        config = EngineConfig(model=str(model), cache_tokens=256, max_context=64, snapshot_memory=0)
        backend = GpuBackend(torch.device(device))
        on_gpu = Driver(build_engine(load_model(config, backend), backend, config)[0])
        ours, theirs = (
            d.generate(prompt, SHORT, images=images) for d in (on_gpu, fresh_engine(model))
        )
        assert (ours.error, ours.tokens) == (None, theirs.tokens)
        found, wanted = ([score.logprob for score in a.scores] for a in (ours, theirs))
        assert found == pytest.approx(wanted, abs=0.01)

    return check


@pytest.mark.parametrize("family", MODELS)
def test_text(assert_as_on_the_cpu, tmp_path, family):
    assert_as_on_the_cpu(save_model(tmp_path, family, **MODELS[family]), random_prompt(5))


def test_gemma3_with_an_image(assert_as_on_the_cpu, tmp_path):
    assert_as_on_the_cpu(
        save_vision_weights(tmp_path, "gemma3"), *image_prompt("gemma3", (0,), text=2)
    )
