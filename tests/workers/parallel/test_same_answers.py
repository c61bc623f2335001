"""Neither pipeline stages nor tensor-parallel shards change a bit of one rank's answer."""

from dataclasses import replace

import pytest

from instep_workers.parallel.stage import RunStep, Stage
from tests.support.engines import SAMPLED, SMALL_VOCAB, fresh_engine, random_prompt, score_bits
from tests.support.gguf_files import TOKENS, convert
from tests.support.models import FAMILIES, save_random_model
from tests.support.ranks import LAYOUTS, PIPELINE, TENSOR
from tests.support.vision import VISION_FAMILIES, image_prompt

PROMPT = random_prompt(50)
SHORT = replace(SAMPLED, max_tokens=8)
SCORED = replace(SAMPLED, max_tokens=4, score_prompt=True)


def scored_bits(driver, prompt=PROMPT):
    answer = driver.generate(prompt, SCORED)
    return answer.bits, score_bits(answer.started.prompt_scores)


def assert_equal_on(sizes, groups, model, prompt=PROMPT):
    expected = scored_bits(fresh_engine(model), prompt)
    for size in sizes:
        assert scored_bits(groups.engine(model, tensor_parallel=size), prompt) == expected, size


def test_stages_equal_one_rank(groups, model):
    answer = groups.engine(model, step_tokens=17, **PIPELINE).generate(PROMPT, SHORT)
    assert answer.bits == fresh_engine(model).generate(PROMPT, SHORT).bits


# Enough of what ranks cannot share for four of them, and biases on the sharded matrices.
_FOR_FOUR_RANKS = {
    "llama": {"num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True},
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 4, "moe_latent_size": 24},
    **{
        family: {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
        for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next")
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_two_three_and_four_ranks_equal_one(groups, small_model, tmp_path, family):
    if overrides := _FOR_FOUR_RANKS.get(family):
        model = save_random_model(tmp_path, family, vocab_size=SMALL_VOCAB, **overrides)
    else:
        model = small_model(family)
    assert_equal_on((2, 3, 4), groups, model)


def test_more_ranks_than_an_mlp_or_an_expert_has_columns(groups, tmp_path):
    narrow = {"intermediate_size": 3, "moe_intermediate_size": 4, "mlp_only_layers": [0]}
    model = save_random_model(tmp_path, "qwen3_moe", vocab_size=SMALL_VOCAB, **narrow)
    assert_equal_on([5], groups, model)


@pytest.mark.parametrize(("family", "stages"), [("nemotron_h", 5), ("gemma4", 3), ("qwen2", 3)])
def test_a_stage_for_each_layer(groups, small_model, family, stages):
    """Some then have no pages, some no recurrent state, and some only one kind of window."""
    model, prompts = small_model(family), [random_prompt(30 + i, seed=i) for i in range(6)]
    answers = groups.engine(model, pipeline_parallel=stages).generate_all(prompts, SHORT)
    expected = fresh_engine(model).generate_all(prompts, SHORT)
    assert [answer.bits for answer in answers] == [answer.bits for answer in expected]


def test_no_layout_changes_the_engine_id(groups, small_model):
    model, found = small_model("qwen3_5"), []
    for layout in ({}, *LAYOUTS.values()):
        bits = groups.engine(model, **layout).generate(PROMPT, SHORT).bits
        found.append((groups.info.engine_id, bits))
    assert found == found[:1] * 4


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images(groups, vision_model, family):
    model, (tokens, images) = vision_model(family), image_prompt(family)

    def ask(driver):
        return driver.generate(tokens, SHORT, images=tuple(images))

    expected = ask(fresh_engine(model)).bits
    for layout in (PIPELINE, TENSOR):
        assert ask(groups.engine(model, **layout)).bits == expected


def test_rank_0_gets_no_image_on_a_later_stage(groups, vision_model, monkeypatch):
    """Its peers there get none, and on GPUs an image decides whether a step is replayed."""
    model, (tokens, images) = vision_model("idefics3"), image_prompt("idefics3")
    driver, execute, image_rows = groups.engine(model, **PIPELINE), Stage.execute, []

    def watched(stage, command, communicator):
        if isinstance(command, RunStep):
            image_rows.append(len(command.batch.image_rows))
        return execute(stage, command, communicator)

    monkeypatch.setattr(Stage, "execute", watched)
    driver.generate(tokens, SHORT, images=tuple(images))
    assert set(image_rows) == {0}


_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
# A GGUF file interleaves the value heads of different key heads, and so of different ranks.
_TILED = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 24}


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
    assert_equal_on((2, 3), groups, model, prompt)
