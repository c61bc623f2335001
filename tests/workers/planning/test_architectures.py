"""Every architecture and weight format can be planned, with or without its weights."""

from dataclasses import replace

import pytest

from instep_core.checkpoint.model_outline import model_outline
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_workers.check.models.vision import VISION_FAMILIES
from instep_workers.models.registry import check_supported
from instep_workers.planning.gpus import GPUS, GpuSpec
from instep_workers.planning.planner import Planner
from tests.support.models import FAMILIES
from tests.support.plans import GIB, LLAMA_8B, planner

SHALLOW = LLAMA_8B | {"num_hidden_layers": 4, "vocab_size": 1024}
LAYER_WEIGHTS = 4 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
TABLE_WEIGHTS = 2 * 1024 * 4096


def assert_config_tells_what_headers_do(folder):
    config = EngineConfig(model=str(folder))
    with model_outline(config.model, None, check_supported) as files:
        assert files.weight_files
        known = Planner(files, config, GPUS["h100"]).plan(2)
        assumed = Planner(replace(files, weight_files=()), config, GPUS["h100"]).plan(2)
    assert known.fits and known.exchanged_bytes
    assert assumed.exchanged_bytes == known.exchanged_bytes
    assert assumed.decode_launches == known.decode_launches
    assert assumed.step_bytes == pytest.approx(known.step_bytes, rel=0.01)
    # Biases are left out, and at these sizes they are not negligible.
    assert assumed.weight_bytes == pytest.approx(known.weight_bytes, rel=0.03)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_model_needs_only_its_config(small_model, family):
    assert_config_tells_what_headers_do(small_model(family))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_vision_model_needs_only_its_config(vision_model, family):
    assert_config_tells_what_headers_do(vision_model(family))


FP8 = {"quant_method": "fp8"}


@pytest.mark.parametrize(
    ("config", "settings", "in_layers", "in_tables"),
    [
        ({"torch_dtype": "float32"}, {}, 4, 4),
        ({"torch_dtype": "float32"}, {"dtype": "float16"}, 2, 2),
        ({}, {"quantize": "q8_0"}, 34 / 32, 34 / 32),
        ({"quantization_config": FP8}, {}, 132 / 128, 2),
        ({"quantization_config": FP8}, {"dtype": "bfloat16"}, 2, 2),
        ({"quantization_config": FP8 | {"ignore": ["re:.*mlp", "self_attn"]}}, {}, 2, 2),
    ],
)
def test_weights_take_what_their_format_does(config, settings, in_layers, in_tables):
    plan = planner(SHALLOW | config, **settings).plan(1)
    expected = in_layers * LAYER_WEIGHTS + in_tables * TABLE_WEIGHTS
    assert plan.weight_bytes == pytest.approx(expected, rel=0.002)


def test_a_pipeline_stage_holds_its_own_layers_and_their_cache():
    one, two = (planner(SHALLOW).plan(1, stages) for stages in (1, 2))
    assert two.weight_bytes == pytest.approx(one.weight_bytes / 2, rel=0.01)
    assert two.cache_tokens > 1.8 * one.cache_tokens


def test_the_suggestion_is_the_smallest_even_layout_that_fits():
    small = planner(
        SHALLOW | {"intermediate_size": 8 * 14336},
        GpuSpec("small", 7 * GIB, (8, 9)),
        step_tokens=64,
    )
    best = small.smallest()
    assert best.fits and best.flags == "--tensor-parallel 4" and not small.plan(2).fits
    assert small.plan(3).fits and not small.plan(3).even_heads


def test_an_uneven_layout_is_suggested_if_no_even_one_fits():
    heads = {"num_attention_heads": 11, "num_key_value_heads": 1, "head_dim": 128}
    wide = SHALLOW | heads | {"hidden_size": 1408, "intermediate_size": 700_000}
    assert planner(wide, "l4", step_tokens=64).smallest().flags == "--tensor-parallel 2"


@pytest.mark.parametrize("settings", [{"max_running": 1024}, {"draft": "ngram"}])
def test_tensor_parallel_ranks_get_room_for_all_logits_only_if_a_step_may_want_them(settings):
    large = SHALLOW | {"num_hidden_layers": 1, "vocab_size": 2**17}
    usual, most = planner(large).plan(2), planner(large, **settings).plan(2)
    assert usual.step_bytes < 2048 * 2**17 * 4 < most.step_bytes
    assert usual.spare_bytes == most.spare_bytes == 512 * 2**17 * 4


def test_a_hybrid_models_running_requests_get_three_states_each():
    mamba = {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 1024, "n_groups": 8}
    hybrid = SHALLOW | mamba | {"model_type": "nemotron_h", "hybrid_override_pattern": "MMM*"}
    plan = planner(hybrid, "l4", step_tokens=1, cache_tokens=4096).plan(1)
    state_bytes = 3 * 64 * 64 * 1024 * 4
    assert 0.7 < 3 * plan.max_running * state_bytes / plan.free_bytes < 0.9


def test_stages_are_suggested_where_a_layer_has_too_few_heads():
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    narrow = planner(SHALLOW | heads | {"intermediate_size": 250_000}, "l4", step_tokens=64)
    assert narrow.smallest().flags == "--tensor-parallel 1 --pipeline-parallel 2"
    with pytest.raises(ConfigError, match="--tensor-parallel is 2"):
        narrow.plan(2)


def test_a_layout_fits_only_if_it_holds_the_context_that_is_asked_for():
    gpu = GpuSpec("small", 5 * GIB, (8, 9))
    assert planner(SHALLOW, gpu).plan(1).fits
    whole = planner(SHALLOW, gpu, max_context=131072).plan(1)
    assert not whole.fits and 4096 < whole.max_context < 131072
