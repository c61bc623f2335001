"""A Gemma 4 with Eagle3 and an image, half on the CPU and half in the Triton kernels."""

from dataclasses import replace

import numpy as np
import torch

from instep_core.config import EngineConfig
from instep_kernels.cpu.backend import CpuBackend
from instep_kernels.gpu import program
from instep_kernels.gpu.backend import GpuBackend
from instep_workers.check.driver import GREEDY
from instep_workers.check.exactness import Engines, Request, one_by_one, run_every_way
from instep_workers.check.models.families import FAMILIES
from instep_workers.check.models.families.shapes import FULL, SLIDING
from instep_workers.check.models.heads import save_eagle3
from instep_workers.check.models.text import random_prompt
from instep_workers.check.models.vision import SMALL_IMAGE_TOKEN, VISION_FAMILIES, image_span
from instep_workers.startup import memory_profile
from tests.support.vision import VisionOracle, save_vision_model

TEXT = FAMILIES["gemma4"] | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 12,
    "tie_word_embeddings": False,
}
TOWER = VISION_FAMILIES["gemma4"]["vision_config"] | {"num_hidden_layers": 1}
# Biased to two tokens, so that a random head guesses some.
SAMPLING = replace(GREEDY, max_tokens=3, temperature=1.0, logit_bias=((5, 9.0), (6, 9.0)))


def test_it_passes_the_exactness_suite_and_is_close_to_transformers(tmp_path, monkeypatch, device):
    # The warm-up alone would take the interpreter longer than this test.
    monkeypatch.setattr(memory_profile, "cache_room", lambda *_: 2**26)
    monkeypatch.setattr(program, "common_shapes", lambda **_: [])
    model = save_vision_model(
        tmp_path / "model",
        "gemma4",
        text_config=TEXT,
        vision_config=TOWER,
        tie_word_embeddings=False,
    )
    # The inputs of a layer on the CPU, of the first on the GPU, and of its second.
    head = save_eagle3(tmp_path / "head", model, ids=(1, 2, 3))
    config = EngineConfig(
        model=str(model), dtype="float32", draft=str(head), draft_tokens=1, gpu_layers=2
    )
    backend = GpuBackend(torch.device(device))
    engines = Engines(backend, config, CpuBackend(), context=32)
    image = image_span(np.random.default_rng(0).integers(0, 256, (12, 24, 3), np.uint8), 9, 2)
    text = random_prompt(14, vocab=SMALL_IMAGE_TOKEN)
    tokens = (*text[:9], SMALL_IMAGE_TOKEN, SMALL_IMAGE_TOKEN, *text[9:])
    # Each prompt fills a page, and a small cache has a second page for only one of the answers.
    plain = random_prompt(16, seed=1, vocab=SMALL_IMAGE_TOKEN)
    requests = [
        Request((tokens, (image,)), SAMPLING),
        Request((plain, ()), replace(SAMPLING, max_tokens=2)),
    ]

    expected, other = one_by_one(engines.start(drafting=False), requests)
    answers = run_every_way(engines, requests, [expected, other])
    assert sum(answer.accepted + answer.rejected for answer in answers)
    assert backend.gpu.replays

    table = VisionOracle(model).table((*tokens, *expected.tokens[:-1]), (image,))
    theirs = table[range(len(tokens) - 1, len(table)), list(expected.tokens)]
    assert np.abs([score.logprob for score in expected.scores] - theirs).max() < 1e-3
