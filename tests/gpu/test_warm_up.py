"""A worker compiles before it serves. Within a request that could pass for a stall."""

from dataclasses import replace

import pytest
import torch

from instep_core.config import EngineConfig
from instep_kernels.gpu.backend import GpuBackend
from instep_workers.check.driver import GREEDY
from instep_workers.check.models.pairs import PAIRS
from instep_workers.check.models.text import random_prompt, save_model
from instep_workers.check.models.vision import save_vision_weights
from instep_workers.loading.load import load_model
from instep_workers.startup.build import build_engine
from tests.support.gpus import BlindGpu, blind_backend, no_kernels, start_on


def variants(launches):
    """What Triton compiles apart, but for the alignment of arguments."""
    return {
        (
            launch.kernel.__name__,
            *(getattr(argument, "dtype", type(argument)) for argument in launch.arguments),
            *launch.options.items(),
        )
        for launch in launches
    }


@pytest.mark.parametrize("pair", ["eagle3-dense", "mtp-hybrid", "assistant-vision", "model-dense"])
def test_a_drafter_needs_no_kernel_or_graph_that_start_up_did_not_make(tmp_path, pair):
    target, draft = PAIRS[pair](tmp_path)
    backend = blind_backend()
    with no_kernels() as starting:
        driver, _ = start_on(backend, target, draft=str(draft), draft_tokens=2)
    captures, replays = backend.gpu.captures, backend.gpu.replays
    with no_kernels() as serving:
        answer = driver.generate(random_prompt(4), replace(GREEDY, max_tokens=5))
    # Every step is a replay from the first on, and so is every round of drafts.
    load = driver.engine.load()
    assert backend.gpu.replays - replays >= load.steps_total + sum(load.proposed_drafts_total)
    assert backend.gpu.captures == captures or pair == "assistant-vision"
    assert answer.accepted
    # An assistant's clusters look up their tokens with one small kernel of their own.
    assert {name for name, *_ in variants(serving) - variants(starting)} <= {"look_up"}


def test_no_graph_is_captured_while_serving(tmp_path):
    backend, model = blind_backend(), save_model(tmp_path, "llama", num_hidden_layers=1)
    with no_kernels():
        driver, _ = start_on(backend, model, step_tokens=24, max_running=20)
        captures, replays = backend.gpu.captures, backend.gpu.replays
        for seed in range(30):
            driver.submit(random_prompt(1 + seed % 5, seed), replace(GREEDY, max_tokens=1 + seed))
        driver.finish()
    assert backend.gpu.captures == captures
    assert backend.gpu.replays - replays == driver.engine.load().steps_total > 30


@pytest.mark.parametrize("family", ["gemma4", "idefics3"])
def test_start_up_encodes_an_image(tmp_path, family):
    backend = GpuBackend(torch.device("cpu"))
    backend.gpu.capability = 9, 0
    model = save_vision_weights(tmp_path, family)
    config = EngineConfig(model=str(model), step_tokens=1, cache_tokens=64, max_context=64)
    loaded = load_model(config, backend)
    with no_kernels() as starting:
        build_engine(loaded, backend, config)
    vision = loaded.model.vision
    with no_kernels() as encoding:
        assert len(vision.encode(vision.example)) == vision.example.length
    assert set() < variants(encoding) < variants(starting)


def test_the_cache_leaves_room_for_a_drafters_steps(tmp_path, caplog):
    target, draft = PAIRS["eagle3-dense"](tmp_path)
    backend = blind_backend(BlindGpu(free=2**34, total=2**34, step_bytes=2**30))
    with no_kernels(), caplog.at_level("INFO"):
        start_on(backend, target, draft=str(draft), step_tokens=1)
    assert "Steps take up to 3 GiB" in caplog.text


def test_a_gpu_takes_larger_steps_than_a_cpu(tmp_path):
    model = save_model(tmp_path, "llama", num_hidden_layers=1)
    with no_kernels():
        driver, _ = start_on(blind_backend(), model, step_tokens=None)
    assert (driver.engine.limits.step_tokens, EngineConfig(model="").largest_step) == (2048, 256)
