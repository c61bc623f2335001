"""Qwen's hybrids and vision models through the Triton kernels, as the CPU answers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from instep_core.config import EngineConfig
from instep_kernels.gpu import program
from instep_workers.check.driver import GREEDY, Driver
from instep_workers.check.models.text import save_model
from instep_workers.check.models.vision import (
    SMALL_IMAGE_TOKEN,
    VISION_FAMILIES,
    image_span,
    save_vision_weights,
)
from instep_workers.loading.load import load_model
from instep_workers.startup import memory_profile
from instep_workers.startup.build import build_engine
from tests.gpu.test_generation import PoisonedBackend
from tests.support.engines import fresh_engine

# Two rows of three tokens, after which rotary positions are three behind the cache's.
IMAGE = image_span(np.random.default_rng(0).integers(0, 256, (24, 36, 3), np.uint8), 1, 6)
PROMPT = (5, *[SMALL_IMAGE_TOKEN] * IMAGE.length, 7)


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("qwen3_vl", 3), ("qwen3_vl_moe", 1), ("qwen3_5_moe", 1), ("qwen3_next", 1)],
)
def test_a_model_answers_as_on_the_cpu(tmp_path, monkeypatch, device, family, tokens):
    images = (IMAGE,) if family in VISION_FAMILIES else ()
    model = (save_vision_weights if images else save_model)(tmp_path, family)
    settings = {"dtype": "float32", "cache_tokens": 256, "max_context": 64, "snapshot_memory": 0}
    config = EngineConfig(model=str(model), **settings)
    backend = PoisonedBackend(torch.device(device))
    monkeypatch.setattr(memory_profile, "cache_room", lambda *_: 2**24)
    monkeypatch.setattr(program, "common_shapes", lambda **_: [])

    on_gpu = Driver(build_engine(load_model(config, backend), backend, config)[0])
    ours, theirs = (
        driver.generate(PROMPT, replace(GREEDY, max_tokens=tokens), images=images)
        for driver in (on_gpu, fresh_engine(model, **settings))
    )
    assert (ours.error, ours.tokens) == (None, theirs.tokens)
    found, wanted = ([score.logprob for score in answer.scores] for answer in (ours, theirs))
    assert found == pytest.approx(wanted, abs=0.002)
    # The third token comes from the graph of the step before it, at another shifted position.
    assert backend.gpu.replays == (tokens == 3)
