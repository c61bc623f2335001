"""What `quantization_config` alone decides: refusals, and sizes before weights are fetched."""

import json

import huggingface_hub
import pytest

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError
from instep_workers.checkpoint.quantization_config import read_quantization
from instep_workers.models.registry import check_supported
from tests.support.packed import awq, gptq


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


def modelopt(algorithm="NVFP4", **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


def auto_round(**settings):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 128, **settings}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "fbgemm_fp8"}, "'fbgemm_fp8'"),
        ({"load_in_4bit": True}, "load_in_4bit"),
        ("gptq", "'gptq'"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"blocks of \[1, 32\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (gptq(bits=3), "3-bit int"),
        (gptq(dynamic={"+:.*down_proj": {"bits": 2}}), "2-bit int"),
        (gptq(group_size=16), "groups of 16"),
        (gptq(checkpoint_format="marlin"), "marlin"),
        (gptq(is_marlin_format=True), "marlin"),
        (gptq(pack_dtype="int16"), "int16"),
        (gptq(rotation="hadamard"), "rotation"),
        (gptq(dynamic=["x"]), "the settings"),
        (awq(version="gemv"), "gemv"),
        (awq(backend="llm-awq"), "llm-awq"),
        (awq(bits=8), "8-bit AWQ"),
        (auto_round(extra_config={"lm_head": {"bits": 2}}), "2-bit int"),
        (auto_round(data_type="fp"), "4-bit fp"),
        (auto_round(packing_format="auto_round:fake"), "fake"),
        (auto_round(rotation_config={"block_size": 32}), "rotation_config"),
        (compressed(num_bits=6), "6-bit int"),
        (compressed(type="float"), "4-bit float weights in groups of None"),
        (compressed(type="float", num_bits=8, group_size=32), "groups of 32"),
        (compressed(block_structure=[128, 128]), "int weights in blocks"),
        (compressed() | {"format": "marlin-24"}, "marlin-24"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "rotated"),
        (compressed() | {"kv_cache_scheme": {"num_bits": 4, "type": "float"}}, "cache of 4-bit"),
        (modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        (modelopt(group_size=32), "group_size 32"),
        (modelopt(kv_cache_quant_algo="NVFP4"), "cache of NVFP4"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), "MXFP8"),
    ],
)
def test_other_schemes_are_refused_by_name(settings, name):
    with pytest.raises(ConfigError, match=f"quantised with .*{name}.* not supported"):
        check_supported({"model_type": "llama", "quantization_config": settings})


@pytest.mark.parametrize("unnamed", [None, {"producer": {"name": "modelopt"}}])
def test_modelopts_own_file_is_judged_before_the_weights(tmp_path, monkeypatch, unnamed):
    files = {
        "config.json": {"model_type": "llama", "quantization_config": unnamed},
        "hf_quant_config.json": {"quantization": {"quant_algo": "W4A8_AWQ"}},
    }
    folder = tmp_path / "models--owner--model" / "snapshots" / ("c" * 40)
    folder.mkdir(parents=True)

    def download(repo, name, revision):
        (folder / name).write_text(json.dumps(files[name]))
        return str(folder / name)

    listing = [*files, "model.safetensors"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, revision: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ConfigError, match="W4A8_AWQ"):
        resolve_model("owner/model", check=check_supported)


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        (awq(modules_to_not_convert=["self_attn"]), [None, 4, None, None]),
        (
            gptq(lm_head=True, dynamic={"-:.*attn": {}, r"+:.*\.up": {"bits": 8}}),
            [None, 8, 4, None],
        ),
        (auto_round(extra_config={".*q_proj.*": {"bits": 16}, "lm_head": {}}), [None, 4, 4, None]),
        (compressed() | {"ignore": ["re:.*visual", "lm_head"]}, [4, 4, None, None]),
        (modelopt("FP8", exclude_modules=["model.layers.0.mlp*", "*visual*"]), [8, None, 8, None]),
    ],
)
def test_each_module_has_its_own_scheme(settings, bits):
    quantization = read_quantization({"text_config": {"quantization_config": settings}})
    layer = "model.layers.0"
    modules = f"{layer}.self_attn.q_proj", f"{layer}.mlp.up_proj", "lm_head", "visual.layers.0.fc"
    schemes = map(quantization.scheme_of, modules)
    assert [scheme and scheme.bits for scheme in schemes] == bits
