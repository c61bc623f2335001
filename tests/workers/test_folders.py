"""Folders as they are published mean here what they mean to transformers, or are refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from instep import LLM
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.loading.load import load_model
from tests.support.engines import GREEDY, SMALL_VOCAB, fresh_engine, random_prompt
from tests.support.models import save_small_tokenizer
from tests.support.oracle import load_oracle, oracle_logprobs

BOUND = 1e-3
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {
    "type": "longrope",
    "original_max_position_embeddings": 128,
    "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}


@pytest.fixture
def edited(small_model, tmp_path):
    """A copy of a family's model, with settings added to config.json and its tensors changed."""

    def edit(family, tensors=None, **settings):
        folder = shutil.copytree(small_model(family), tmp_path / family)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        if tensors:
            weights = folder / "model.safetensors"
            save_file(tensors(load_file(weights)), weights, {"format": "pt"})
        return folder

    return edit


def assert_agrees(folder, length=100, **settings):
    prompt = random_prompt(length)
    ours = fresh_engine(folder, dtype="float32", **settings).prompt_logprobs(prompt)
    assert np.abs(ours - oracle_logprobs(load_oracle(folder), prompt)).max() < BOUND


def loaded(folder):
    return load_model(EngineConfig(model=str(folder)), CpuBackend(1)).model


@pytest.mark.parametrize(
    ("family", "scaling", "stated", "context"),
    [
        ("qwen2", YARN, 256, 1024),
        ("qwen3", YARN, 320, 1024),
        ("qwen3_moe", YARN | {"factor": None}, 512, 512),
        ("llama", {"type": "linear", "factor": 2.0}, 128, 256),
        ("llama", {"type": "dynamic", "factor": 2.0}, 128, 128),
        ("llama", LONGROPE, 512, 128),
        ("llama", LONGROPE | {"long_factor": LONGROPE["short_factor"]}, 256, 256),
    ],
)
def test_stretched_positions_set_the_context(edited, family, scaling, stated, context):
    folder = edited(family, rope_scaling=scaling, max_position_embeddings=stated)
    assert loaded(folder).max_context == context
    assert_agrees(folder, context - 1, max_context=context)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_settings_mean_the_same(edited, family, settings):
    assert_agrees(edited(family, **settings))


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name.removeprefix("model."): t for name, t in tensors.items()},
        lambda tensors: {name: t.double() for name, t in tensors.items()},
    ],
    ids=["saved-without-a-head", "float64"],
)
def test_tensors_mean_the_same(edited, change):
    assert_agrees(edited("qwen3", change))


def test_the_weights_that_the_configuration_names_are_the_ones_read(edited):
    folder = edited("llama", transformers_weights="tuned.safetensors")
    tensors = load_file(folder / "model.safetensors")
    tuned = {name: tensor * 0.9 for name, tensor in tensors.items()}
    save_file(tuned, folder / "tuned.safetensors", {"format": "pt"})
    assert_agrees(folder)


@pytest.mark.parametrize(
    ("family", "name", "size"),
    [
        ("llama", "model.layers.0.self_attn.q_proj.bias", 72),
        ("llama", "model.layers.1.mlp.up_proj.bias", 104),
        ("qwen2", "model.layers.0.self_attn.o_proj.bias", 72),
        ("llama", "lm_head.bias", SMALL_VOCAB),
    ],
)
def test_a_bias_that_transformers_would_drop_is_refused(edited, family, name, size):
    with pytest.raises(ConfigError, match=name):
        loaded(edited(family, lambda tensors: tensors | {name: torch.ones(size)}))


@pytest.mark.parametrize(
    "settings", [{"is_causal": False}, {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}]
)
def test_settings_that_are_not_applied_are_refused_by_name(edited, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        loaded(edited("llama", **settings))


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_suppressed_and_biased_tokens_give_the_answer_of_transformers(edited, file):
    folder, prompt = edited("llama"), random_prompt(20)
    save_small_tokenizer(folder, SMALL_VOCAB)
    plain = fresh_engine(folder).generate(prompt, replace(GREEDY, max_tokens=12)).tokens
    settings = json.loads((folder / file).read_text()) | {
        "suppress_tokens": [plain[0], SMALL_VOCAB + 5],
        "bad_words_ids": [[token] for token in plain[1:]],
        "sequence_bias": [[[7], 2.5]],
    }
    (folder / "generation_config.json").unlink()
    (folder / file).write_text(json.dumps(settings))
    expected = load_oracle(folder).generate(torch.tensor([prompt]), max_new_tokens=12)[0, 20:]
    with LLM(str(folder), dtype="float32", cache_tokens=512, threads=1) as llm:
        greedy = llm.generate(list(prompt), temperature=0, max_tokens=12)
        urged = llm.generate(list(prompt), logit_bias={plain[0]: 100}, top_p=0.9, seed=1)
    assert list(greedy.choices[0].token_ids) == expected.tolist()
    assert set(plain).isdisjoint(urged.choices[0].token_ids)
