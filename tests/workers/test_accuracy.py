"""Small random models of each family agree with transformers."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from instep_core.config import EngineConfig
from instep_kernels.reference.backend import ReferenceBackend
from instep_workers.startup.build import start_engine
from tests.support.engines import GREEDY, SMALL_VOCAB, Driver, fresh_engine, random_prompt
from tests.support.family_checks import BOUND, distance
from tests.support.models import save_random_model
from tests.support.oracle import load_oracle, oracle_logprobs, oracle_table

PROMPT = random_prompt(150)
worst_difference = partial(distance, prompt=PROMPT)


def test_every_logprob_of_prompt_and_answer(model):
    whole_vocabulary = replace(GREEDY, logprobs=SMALL_VOCAB, score_prompt=True)
    answer = fresh_engine(model, dtype="float32").generate(PROMPT, whole_vocabulary)
    expected = oracle_table(load_oracle(model), (*PROMPT, *answer.tokens[:-1])).numpy()
    scores = (*answer.started.prompt_scores, *answer.scores)
    ours = np.array([[value for _, value in sorted(score.alternatives)] for score in scores])
    assert np.abs(ours - expected).max() < BOUND


def test_the_reference_back_end_runs_the_same_model(model):
    config = EngineConfig(model=str(model), dtype="float32", cache_tokens=512, step_tokens=37)
    ours = Driver(start_engine(config, ReferenceBackend())[0]).prompt_logprobs(PROMPT)
    assert np.abs(ours - oracle_logprobs(load_oracle(model), PROMPT)).max() < BOUND


_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "yarn", **_STRETCHED}, "max_position_embeddings": 256},
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_STRETCHED,
            }
        },
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 1, "tie_word_embeddings": True},
    ],
    ids=["linear", "dynamic", "yarn", "llama3", "biases", "one-key-head"],
)
def test_variants_of_llama(tmp_path, settings):
    save_random_model(tmp_path, vocab_size=SMALL_VOCAB, **settings)
    assert worst_difference(tmp_path, tmp_path) < BOUND


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
class TestTheBoundCatchesFaults:
    def test_wrong_rotary_base(self, small_model, family, tmp_path):
        broken = shutil.copytree(small_model(family), tmp_path / "broken")
        config = json.loads((broken / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] *= 1.1
        (broken / "config.json").write_text(json.dumps(config))
        assert worst_difference(broken, small_model(family)) > 10 * BOUND

    def test_each_ignored_norm(self, small_model, family, tmp_path):
        tensors = load_file(small_model(family) / "model.safetensors")
        norms = [name for name in tensors if "norm" in name and "layers.1" not in name]
        assert len(norms) >= 3
        for name in norms:
            broken = shutil.copytree(small_model(family), tmp_path / name)
            save_file({**tensors, name: tensors[name] * 0 + 1}, broken / "model.safetensors")
            assert worst_difference(broken, small_model(family)) > 10 * BOUND, name
