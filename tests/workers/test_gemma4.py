"""What is particular to Gemma 4. test_accuracy.py and test_exact.py run its families too."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.loading.load import load_model
from tests.support.engines import fresh_engine, random_prompt
from tests.support.meta import assert_reads_whole_checkpoint
from tests.support.oracle import load_oracle, oracle_logprobs
from tests.support.sparse_models import GEMMA_31B

PROMPT = random_prompt(80)
BOUND = 1e-3
each_family = pytest.mark.parametrize("family", ["gemma4", "gemma4_shared", "gemma4_experts"])


def logprobs(folder):
    return fresh_engine(folder, dtype="float32").prompt_logprobs(PROMPT)


def variant(source, folder, tensors=None, **settings):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    save_file(
        load_file(source / "model.safetensors") | (tensors or {}), folder / "model.safetensors"
    )
    return folder


def rotary(**full):
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    full = {"rope_type": "default", "rope_theta": 1e6, **full}
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": full}}


@each_family
def test_the_bound_catches_each_wrong_setting(small_model, family, tmp_path):
    expected = oracle_logprobs(load_oracle(small_model(family)), PROMPT)
    assert np.abs(logprobs(small_model(family)) - expected).max() < BOUND
    faults = {
        "no-window": {"sliding_window": 8192},
        "window-off-by-one": {"sliding_window": 25},
        "no-cap": {"final_logit_softcapping": None},
        "every-pair-turns": rotary(),
        "pairs-within-the-first-quarter": rotary(partial_rotary_factor=0.25),
    }
    for name, settings in faults.items():
        broken = variant(small_model(family), tmp_path / name, **settings)
        assert np.abs(logprobs(broken) - expected).max() > 10 * BOUND, name


@each_family
def test_the_bound_catches_each_ignored_norm_and_scale(small_model, family, tmp_path):
    expected = logprobs(small_model(family))
    tensors = load_file(small_model(family) / "model.safetensors")
    names = [k for k, v in tensors.items() if v.ndim == 1 and not re.search(r"layers\.[1-9]", k)]
    assert "model.layers.0.layer_scalar" in names
    for name in names:
        broken = variant(small_model(family), tmp_path / name, {name: tensors[name] * 0 + 1})
        assert np.abs(logprobs(broken) - expected).max() > 10 * BOUND, name


def test_huge_divisors_stop_pairs_as_proportional_rotary_does(small_model, tmp_path):
    divided = rotary(frequency_divisors=[1] * 3 + [1e30] * 9)
    folder = variant(small_model("gemma4"), tmp_path / "divided", **divided)
    assert logprobs(folder).tobytes() == logprobs(small_model("gemma4")).tobytes()


def test_weights_that_shared_layers_and_audio_leave_unused_may_be_present(small_model, tmp_path):
    names = [f"model.layers.4.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm")]
    names += ["model.audio_tower.output_proj", "model.embed_audio.embedding_projection"]
    original = small_model("gemma4_shared")
    folder = variant(original, tmp_path / "more", {f"{n}.weight": torch.ones(3) for n in names})
    assert logprobs(folder).tobytes() == logprobs(original).tobytes()


def test_the_last_cache_of_each_type_is_reachable(small_model):
    loaded = load_model(EngineConfig(model=str(small_model("gemma4_shared"))), CpuBackend())
    _, full, sliding = loaded.cache_layers
    assert loaded.model.last_kv == {"sliding_attention": sliding, "full_attention": full}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "cannot generate text"),
        ({"hidden_activation": "mish"}, "activation 'mish' is not supported"),
        (rotary(frequency_divisors=[1.0]), "expected 12 positive numbers"),
        (rotary(frequency_divisors=[0.0] * 12), "expected 12 positive numbers"),
    ],
)
def test_settings_that_cannot_run_are_refused(small_model, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        fresh_engine(variant(small_model("gemma4"), tmp_path / "refused", **settings))


_LARGE_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "standardize": True,
}
_LARGE_TEXT = {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
# What is left out is transformers' default. Each ends with its cache layers, counted by their
# heads, head size and window.
PUBLISHED = {
    "31B": (
        _LARGE_TEXT | GEMMA_31B,
        _LARGE_TOWER,
        {(16, 256, 1024): 50, (4, 512, None): 10},
    ),
    "26B-A4B": (
        {
            **_LARGE_TEXT,
            "hidden_size": 2816,
            "intermediate_size": 2112,
            "num_hidden_layers": 30,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
        _LARGE_TOWER,
        {(8, 256, 1024): 25, (2, 512, None): 5},
    ),
    "E2B": (
        {
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 35,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
        },
        {"use_clipped_linears": True},
        {(1, 256, 512): 12, (1, 512, None): 3},
    ),
    "E4B": (
        {
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 42,
            "num_key_value_heads": 2,
            "num_kv_shared_layers": 18,
        },
        {"use_clipped_linears": True},
        {(2, 256, 512): 20, (2, 512, None): 4},
    ),
}


@pytest.mark.parametrize("size", PUBLISHED)
def test_published_sizes(size):
    text, tower, cache = PUBLISHED[size]
    config = {"model_type": "gemma4", "text_config": text, "vision_config": tower}
    if size.startswith("E"):
        config["audio_config"] = {}
    state = assert_reads_whole_checkpoint(config, AutoModelForImageTextToText, unused="audio")
    assert Counter((kv.heads, kv.head_size, kv.window) for kv in state.cache_layers) == cache
