"""Stages change no bit of one rank's answer, and slices only its rounding."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.engines import SAMPLED, SMALL_VOCAB, fresh_engine, random_prompt
from tests.support.gguf_files import TOKENS, convert
from tests.support.models import save_random_model
from tests.support.ranks import LAYOUTS, PIPELINE, TENSOR
from tests.support.vision import VISION_FAMILIES, image_prompt

PROMPT = random_prompt(50)
SHORT = replace(SAMPLED, max_tokens=8)
ROUNDING = 1e-4


def assert_close(divided, whole, prompt=PROMPT, tolerance=ROUNDING):
    ours, expected = divided.prompt_logprobs(prompt), whole.prompt_logprobs(prompt)
    np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance)


def test_stages_equal_one_rank(groups, model):
    answer = groups.engine(model, step_tokens=17, **PIPELINE).generate(PROMPT, SHORT)
    assert answer.bits == fresh_engine(model).generate(PROMPT, SHORT).bits


def test_slices_equal_one_rank_within_rounding(groups, model):
    whole = fresh_engine(model, dtype="float32")
    assert_close(groups.engine(model, dtype="float32", **TENSOR), whole)


@pytest.mark.parametrize(
    ("family", "ranks", "overrides"),
    [
        ("llama", 2, {"num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}),
        # Two key heads on five ranks, of which one has no columns of the MLP.
        ("llama", 5, {"attention_bias": True, "mlp_bias": True}),
        ("qwen3_moe", 3, {}),
        ("gemma4_shared", 3, {}),
        ("lfm2", 4, {}),
        ("qwen3_5", 2, {"linear_num_key_heads": 3}),
        ("nemotron_h", 3, {"mamba_num_heads": 8, "n_groups": 4, "moe_latent_size": 24}),
    ],
)
def test_heads_need_not_divide_evenly(groups, tmp_path, family, ranks, overrides):
    model = save_random_model(tmp_path, family, vocab_size=SMALL_VOCAB, **overrides)
    whole = fresh_engine(model, dtype="float32")
    assert_close(groups.engine(model, dtype="float32", tensor_parallel=ranks), whole)


@pytest.mark.parametrize(("family", "stages"), [("nemotron_h", 5), ("gemma4", 3), ("qwen2", 3)])
def test_a_stage_for_each_layer(groups, small_model, family, stages):
    """Some then have no pages, some no recurrent state, and some only one kind of window."""
    model, prompts = small_model(family), [random_prompt(30 + i, seed=i) for i in range(6)]
    answers = groups.engine(model, pipeline_parallel=stages).generate_all(prompts, SHORT)
    expected = fresh_engine(model).generate_all(prompts, SHORT)
    assert [answer.bits for answer in answers] == [answer.bits for answer in expected]


def test_only_slices_change_the_fingerprint(groups, small_model):
    model, found = small_model("qwen3_5"), {}
    for name, layout in {"one": {}, **LAYOUTS}.items():
        bits = groups.engine(model, **layout).generate(PROMPT, SHORT).bits
        found[name] = groups.info.engine_id, bits
    assert found["one"] == found["pipeline"]
    assert found["tensor"] == found["both"]
    assert found["one"][0] != found["tensor"][0]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images(groups, vision_model, family):
    model, (tokens, images) = vision_model(family), image_prompt(family)

    def ask(driver):
        return driver.generate(tokens, SHORT, images=tuple(images))

    expected = ask(fresh_engine(model, dtype="float32"))
    assert ask(groups.engine(model, dtype="float32", **PIPELINE)).bits == expected.bits
    sliced = ask(groups.engine(model, dtype="float32", **TENSOR))
    assert sliced.tokens == expected.tokens
    ours, theirs = ([score.logprob for score in a.scores] for a in (sliced, expected))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=ROUNDING)


_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
_TILED = {"linear_num_value_heads": 4, "linear_value_head_dim": 24}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        # Heads of 24 columns end inside blocks of 32.
        ("llama", {"head_dim": 24}),
        ("qwen3_5", _TILED),
        ("gemma4_experts", {"moe_intermediate_size": 96, "head_dim": 16}),
    ],
)
def test_quantised_gguf_files(groups, tmp_path, family, overrides):
    settings = {**_BLOCKS, **overrides, "vocab_size": len(TOKENS)}
    contents = convert(save_random_model(tmp_path / "source", family, **settings))
    model = contents.write(tmp_path / "model.gguf", "Q4_0")
    prompt = random_prompt(50, vocab=len(TOKENS))
    whole = fresh_engine(model).prompt_logprobs(prompt)
    assert groups.engine(model, **PIPELINE).prompt_logprobs(prompt).tobytes() == whole.tobytes()
    # Expanded, the same blocks show that each weight met its own activation.
    floats = fresh_engine(model, dtype="float32")
    assert_close(groups.engine(model, dtype="float32", **TENSOR), floats, prompt)
    # Otherwise activations round to 8 bits, in other company, and no worse than on one rank.
    sliced, truth = (
        groups.engine(model, **TENSOR).prompt_logprobs(prompt),
        floats.prompt_logprobs(prompt),
    )
    assert np.median(np.abs(sliced - truth)) < 2 * np.median(np.abs(whole - truth))
