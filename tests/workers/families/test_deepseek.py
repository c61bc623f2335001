"""DeepSeek-V3, Kimi K2 and GLM-4.5: their special features, variants, formats and real sizes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.models.registry import check_supported
from tests.support import large_configs
from tests.support.engines import SAMPLED, SMALL_VOCAB, fresh_engine
from tests.support.family_checks import (
    BOUND,
    PROMPT,
    assert_builds_at_full_size,
    assert_dropping_fails,
    distance,
    edited_copy,
)
from tests.support.gguf_files import TOKENS, answer_bits, convert, logprobs
from tests.support.large_configs import DEEPSEEK_V3, FP8, KIMI_K2
from tests.support.models import FAMILIES, save_random_model
from tests.support.plans import planner
from tests.workers.test_fp8 import quantize

YARN = FAMILIES["deepseek_v3"]["rope_parameters"]
_WHOLE_HEADS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}


@pytest.mark.parametrize(
    ("family", "settings", "tensors"),
    [
        ("deepseek_v3", {"n_group": 1, "topk_group": 1}, None),
        ("deepseek_v3", {"routed_scaling_factor": 1.0}, None),
        ("deepseek_v3", {"norm_topk_prob": False}, None),
        ("deepseek_v3", None, {"e_score_correction_bias": torch.zeros_like}),
        ("deepseek_v3", None, {"shared_experts.down_proj.weight": torch.zeros_like}),
        ("deepseek_v3", None, {"kv_a_layernorm.weight": torch.ones_like}),
        ("deepseek_v3", None, {"q_a_layernorm.weight": torch.ones_like}),
        # The angles keep their scale of one, and the scores lose theirs.
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1e-9, "mscale_all_dim": 1e-9}}, None),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0}}, None),
        ("glm4_moe", {"rope_parameters": _WHOLE_HEADS, "partial_rotary_factor": 1.0}, None),
        ("glm4_moe", None, {"k_norm.weight": torch.ones_like}),
        ("glm4_moe", None, {"v_proj.bias": torch.zeros_like}),
    ],
)
def test_dropping_a_feature_fails(small_model, tmp_path, family, settings, tensors):
    assert_dropping_fails(small_model(family), tmp_path, settings, tensors)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 1.2}}),
        ("deepseek_v3", {"attention_bias": True, "rope_parameters": None, "rms_norm_eps": 0.1}),
        ("deepseek_v3", {"rope_parameters": YARN | {"beta_fast": 1.0, "beta_slow": 1.0}}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
        ("glm4_moe", {"use_qk_norm": False}),
    ],
    ids=["plain-queries", "no-yarn", "kimi-yarn", "glm-flash", "glm-air"],
)
def test_variants_agree_with_transformers(tmp_path, family, settings):
    save_random_model(tmp_path, family, vocab_size=SMALL_VOCAB, **settings)
    assert distance(tmp_path, tmp_path) < BOUND


def test_kimi_is_deepseek_under_another_name(small_model, tmp_path):
    code = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.Config"}}
    kimi = edited_copy(small_model("deepseek_v3"), tmp_path / "kimi", code)
    assert answer_bits(kimi) == answer_bits(small_model("deepseek_v3"))


def test_fp8_tiles_as_published(tmp_path):
    shape = {"hidden_size": 128, "kv_lora_rank": 128, "q_lora_rank": 128, "v_head_dim": 64}
    meant = save_random_model(
        tmp_path / "meant", "deepseek_v3", vocab_size=SMALL_VOCAB, topk_group=3, **shape
    )
    stored = edited_copy(meant, tmp_path / "fp8", {"quantization_config": FP8})
    floats = {name: t.clone() for name, t in load_file(meant / "model.safetensors").items()}
    packed = dict(floats)
    # Narrower rows are rounded to bfloat16, which would hide a fault.
    for name in [n for n, t in floats.items() if "_proj" in n and t.shape[1] % 128 == 0]:
        packed[name], scales, floats[name] = quantize(floats[name], 128, 128)
        packed[f"{name}_scale_inv"] = scales.reshape(-(-len(floats[name]) // 128), -1)
    assert "model.layers.0.self_attn.kv_b_proj.weight_scale_inv" in packed
    save_file(floats, meant / "model.safetensors")
    save_file(packed, stored / "model.safetensors")
    assert distance(stored, meant) < BOUND
    assert np.median(np.abs(logprobs(stored) - logprobs(meant))) < 0.1
    lone, chunked = (fresh_engine(stored, step_tokens=n).generate(PROMPT, SAMPLED) for n in (99, 7))
    assert lone.bits == chunked.bits


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its heads are whole blocks."""
    heads = {"qk_nope_head_dim": 32, "v_head_dim": 32}
    folder = tmp_path_factory.mktemp("source")
    return save_random_model(folder, "deepseek_v3", vocab_size=len(TOKENS), **heads)


def test_a_gguf_file_with_quantised_heads(source, tmp_path):
    path = convert(source).write(tmp_path / "model.gguf", "Q8_0")
    assert resolve_model(str(path)).gguf.tensors["blk.0.attn_k_b.weight"].kind == "Q8_0"
    assert 0 < np.median(np.abs(logprobs(path) - logprobs(source))) < 0.1


def test_an_older_gguf_file_keeps_keys_and_values_in_one_matrix(source, tmp_path):
    new, saved = convert(source), load_file(source / "model.safetensors")
    tensors = {n: t for n, t in new.tensors.items() if "_k_b." not in n and "_v_b." not in n}
    for i in range(2):
        whole = saved[f"model.layers.{i}.self_attn.kv_b_proj.weight"]
        tensors[f"blk.{i}.attn_kv_b.weight"] = whole.numpy()
    settings = new.settings | {".attention.head_count_kv": 6}
    for part in ("key", "value"):
        settings[f".attention.{part}_length"] = settings.pop(f".attention.{part}_length_mla")
    old = replace(new, settings=settings, tensors=tensors).write(tmp_path / "old.gguf")
    assert answer_bits(old) == answer_bits(source)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({".expert_gating_func": 1}, "softmax, as in DeepSeek-V2"),
        ({".attention.temperature_scale": 0.1}, "Mistral Large 3"),
    ],
)
def test_other_models_of_the_gguf_architecture_are_refused(source, tmp_path, settings, named):
    contents = convert(source)
    path = replace(contents, settings=contents.settings | settings).write(tmp_path / "model.gguf")
    with pytest.raises(ConfigError, match=f"{named}.* not supported"):
        resolve_model(str(path))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "deepseek_v32"}, "'deepseek_v32'"),
        ({"model_type": "glm_moe_dsa"}, "'glm_moe_dsa'"),
        ({"model_type": "kimi_k25"}, "'kimi_k25'"),
        ({"index_topk": 2048}, "index_topk 2048"),
        ({"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ({"topk_method": "group_limited_greedy"}, "'group_limited_greedy'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ({"rope_interleave": False}, "rope_interleave False"),
    ],
)
def test_a_variant_is_refused_from_its_configuration(settings, named):
    with pytest.raises(ConfigError, match=f"{named} is not supported"):
        check_supported(DEEPSEEK_V3 | settings)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("DEEPSEEK_V3", 671),
        ("GLM_4_5_AIR", 107),
        ("GLM_4_7_FLASH", 30),
        # Each has tens of thousands of tensors, and the code of a smaller one above.
        pytest.param("KIMI_K2", 1026, marks=pytest.mark.peers),
        pytest.param("GLM_4_5", 353, marks=pytest.mark.peers),
    ],
)
def test_published_sizes(name, billions):
    config = getattr(large_configs, name)
    check_supported(config)
    assert_builds_at_full_size(
        config | ({"model_type": "deepseek_v3"} if config is KIMI_K2 else {}), billions
    )


@pytest.mark.parametrize(("kv_dtype", "value_bytes"), [("auto", 2), ("q8_0", 34 / 32)])
def test_a_plan_gives_every_rank_the_whole_latent_cache(kv_dtype, value_bytes):
    dense = KIMI_K2 | {"num_hidden_layers": 3, "first_k_dense_replace": 3, "vocab_size": 1024}
    for ranks in (1, 4):
        plan = planner(dense, "l4", kv_dtype=kv_dtype).plan(ranks)
        cache_bytes = plan.free_bytes - plan.adapter_bytes
        padding = cache_bytes / plan.cache_tokens - 3 * (512 + 64) * value_bytes
        assert 0 <= padding < 2 * 4096 / PAGE_TOKENS
