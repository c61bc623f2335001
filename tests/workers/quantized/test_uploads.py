"""The layouts and settings that published checkpoints have, and transformers does not write."""

import json

import pytest
import torch
from safetensors.torch import save_file

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.quantization.blocks import FP8_KIND
from instep_workers.checkpoint.quantization_config import read_quantization
from instep_workers.checkpoint.reader import FileCheckpoint, safetensors_entries
from instep_workers.layers.rope_settings import context_of
from instep_workers.loading.hf_compat import with_upright_experts
from instep_workers.loading.source import read_config
from instep_workers.models.registry import check_supported
from instep_workers.planning.meta_weights import build_on_meta
from instep_workers.sharding.shard import Shard
from tests.support.packed import awq, gptq

EXPERTS = "model.language_model.layers.0.mlp.experts."
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def outline(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return resolve_model(str(folder), check=check_supported, weights=False)


def planned_kinds(folder, **config):
    files = outline(folder, **config)
    return build_on_meta(files, EngineConfig(model=str(folder)), Shard(), None)[1].kept


@pytest.mark.parametrize("scales_of", ["tiles", "a row of outputs", "a column of outputs"])
def test_qwen3_vls_transposed_fp8_experts_stay_fp8(tmp_path, scales_of):
    """The first matrix is square, so no shape shows which way its tiles' scales lie."""
    random, tensors, expected = torch.Generator().manual_seed(0), {}, {}
    for name, inputs, outputs in (("gate_up_proj", 256, 256), ("down_proj", 128, 256)):
        codes = torch.randn(2, inputs, outputs, generator=random).to(torch.float8_e4m3fn)
        if scales_of == "tiles":
            scales = torch.rand(2, inputs // 128, outputs // 128, generator=random)
            spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        else:
            spread = torch.rand(2, 1, outputs, generator=random)
            scales = spread if "row" in scales_of else spread.mT.contiguous()
        tensors |= {EXPERTS + name: codes, f"{EXPERTS}{name}_scale_inv": scales}
        expected[EXPERTS + name] = (codes.float() * spread).mT
    save_file(tensors, tmp_path / "model.safetensors")
    entries = safetensors_entries([tmp_path / "model.safetensors"])
    checkpoint = FileCheckpoint(with_upright_experts(entries))
    for name, floats in expected.items():
        weight = checkpoint.read(name)
        assert weight.kind == checkpoint.kind(name) == FP8_KIND
        assert torch.equal(weight.floats(), floats)


@pytest.mark.parametrize(
    ("model_type", "matrices"), [("qwen3_moe", "(gate|up|down)_proj"), ("mixtral", "w[123]")]
)
def test_a_plan_finds_experts_that_are_named_one_by_one(tmp_path, model_type, matrices):
    group = {"targets": [rf"re:.*experts\.\d+\.{matrices}$"], "weights": {"num_bits": 4}}
    kinds = planned_kinds(
        tmp_path,
        model_type=model_type,
        num_hidden_layers=1,
        num_local_experts=8,
        hidden_size=256,
        intermediate_size=128,
        moe_intermediate_size=128,
        quantization_config={"quant_method": "compressed-tensors", "config_groups": {"0": group}},
    )
    assert kinds["I4_128"] == 8 * 3 * 256 * 128


def test_a_plan_finds_what_a_text_only_hybrid_excludes(tmp_path):
    settings = NVFP4 | {"ignore": ["lm_head", "model.layers.0.*"]}
    config = {"model_type": "qwen3_next", "num_hidden_layers": 1, "num_experts": 16}
    assert set(planned_kinds(tmp_path, **config, quantization_config=settings)) == {"BF16"}


def test_gptqs_dynamic_does_not_quantise_the_embeddings_that_it_names():
    settings = gptq(dynamic={"lm_head": {}, "model.embed_tokens": {}})
    scheme_of = read_quantization({"quantization_config": settings}).scheme_of
    assert scheme_of("lm_head") is scheme_of("model.embed_tokens") is None
    assert scheme_of("model.layers.0.mlp.up_proj").bits == 4


@pytest.mark.parametrize("in_file", [False, True])
def test_older_modelopt_uploads_name_no_method(tmp_path, in_file):
    settings = {"quant_algo": "NVFP4"}
    if in_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        settings["quant_library"] = "modelopt"
    files = outline(tmp_path, model_type="llama", quantization_config=settings)
    assert read_quantization(files.config).layout == "modelopt"


def test_older_mlx_uploads_are_refused_by_name():
    with pytest.raises(ConfigError, match="'mlx'"):
        check_supported({"model_type": "llama", "quantization": {"group_size": 64, "bits": 4}})


@pytest.mark.parametrize("settings", [NVFP4, awq(), gptq()])
def test_gpt_oss_is_refused_only_if_its_experts_are_requantised(settings):
    with pytest.raises(ConfigError, match="gpt-oss's experts quantised with"):
        check_supported({"model_type": "gpt_oss", "quantization_config": settings})
    spared = settings | {"modules_to_not_convert": ["experts"]}
    check_supported({"model_type": "gpt_oss", "quantization_config": spared})


def test_gemma_3s_context_already_counts_its_rotary_scaling():
    published = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8}}
    assert context_of(read_config("gemma", published)) == 131_072
