"""A model split by `--gpu-layers`. With a CPU on both sides it has the whole model's bits."""

from dataclasses import replace

import numpy as np
import pytest

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import StateLayer
from instep_kernels.cpu.backend import CpuBackend
from instep_kernels.reference.backend import ReferenceBackend
from instep_workers.check.exactness import Engines, check_split
from instep_workers.check.models.vision import VISION_FAMILIES, image_prompt
from instep_workers.hardware import host
from instep_workers.loading.load import find_model, load_model, load_split
from instep_workers.loading.source import ModelSource
from instep_workers.sharding.shard import Shard
from tests.support.engines import GREEDY, SAMPLED, fresh_engine, random_prompt

SHORT = replace(SAMPLED, max_tokens=4)


def splits(folder):
    """Every number of layers that the GPU can have."""
    config = EngineConfig(model=str(folder))
    model, state = ModelSource(find_model(config), config).build(Shard(), None)
    return range(state.together, len(model.layers))


def split_engine(folder, gpu_layers, backend=None, **settings):
    config = EngineConfig(model=str(folder), gpu_layers=gpu_layers, **settings)
    return Engines(backend or CpuBackend(), config, CpuBackend()).start(step_tokens=19)


def test_every_split_of_every_family_has_the_whole_models_bits(model):
    # The second prompt leaves the first inside a page, which each side must copy.
    first = random_prompt(40)
    prompts = first, (*first[:37], 9, 8)
    expected = [fresh_engine(model).generate(prompt, SHORT).bits for prompt in prompts]
    assert splits(model)
    for gpu_layers in splits(model):
        driver = split_engine(model, gpu_layers)
        assert [driver.generate(prompt, SHORT).bits for prompt in prompts] == expected
        again = driver.generate(first, SHORT)
        assert (again.cached, again.bits) == (39, expected[0])


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_are_encoded_on_one_side_and_embedded_on_the_other(vision_model, family):
    folder, (tokens, images) = vision_model(family), image_prompt(family)
    expected = fresh_engine(folder).generate(tokens, SHORT, images=images)
    answer = split_engine(folder, splits(folder)[-1]).generate(tokens, SHORT, images=images)
    assert answer.tokens and answer.bits == expected.bits


@pytest.mark.parametrize(
    ("pair", "gpu_layers"),
    [("eagle3-vision", 1), ("mtp-hybrid", 2), ("assistant-vision", 2), ("model-sliding", 1)],
)
def test_drafters_and_travelling_pages_change_no_bit(tmp_path, pair, gpu_layers):
    assert "the bits of no drafter" in check_split(CpuBackend(), pair, tmp_path, gpu_layers)


def test_each_side_has_its_own_weights_and_cache(small_model):
    folder, prompt = small_model("qwen3_5"), random_prompt(40)
    config = EngineConfig(model=str(folder), dtype="float32")
    loaded, whole = (
        load_split(config, CpuBackend(), CpuBackend(), 2),
        load_model(config, CpuBackend()),
    )
    assert loaded.identity == whole.identity
    for layers in (loaded.host.cache_layers, loaded.cache_layers):
        assert any(isinstance(layer, StateLayer) for layer in layers)
    assert len(loaded.host.cache_layers) + len(loaded.cache_layers) == len(whole.cache_layers)

    # These back ends' handles differ, so a layer that ran on the wrong one would raise.
    mixed = split_engine(folder, 2, ReferenceBackend(), dtype="float32").prompt_logprobs(prompt)
    on_cpu = fresh_engine(folder, dtype="float32").prompt_logprobs(prompt)
    assert 0 < np.abs(mixed - on_cpu).max() < 1e-3


def test_progress_on_either_side_is_seen(llama):
    cpu, other = CpuBackend(), CpuBackend()
    driver = Engines(other, EngineConfig(model=str(llama), gpu_layers=1), cpu).start()
    driver.generate(random_prompt(3), replace(GREEDY, max_tokens=1))
    assert 0 < cpu.ops_run() == driver.engine.ops_run() - other.ops_run()


def test_layers_that_share_keys_are_not_parted(small_model):
    with pytest.raises(ConfigError, match=r"--gpu-layers is 2.*last 4 share keys.*at least 4"):
        split_engine(small_model("gemma4_shared"), 2)


def test_layers_beyond_the_hosts_memory_are_refused(llama, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 1000)
    with pytest.raises(ConfigError, match="that --gpu-layers 1 leaves to the CPU need 1 MiB"):
        split_engine(llama, 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpu_layers": 3, "tensor_parallel": 2}, "--gpu-layers.*2 ranks.*--tensor-parallel"),
        ({"gpu_layers": "auto", "pipeline_parallel": 3}, "--gpu-layers.*3 ranks"),
        ({"gpu_layers": 3, "device": "cpu"}, "--gpu-layers 3 needs a GPU"),
    ],
)
def test_what_cannot_be_combined_with_it_is_named(settings, words):
    with pytest.raises(ConfigError, match=words):
        EngineConfig(model="any", **settings)
