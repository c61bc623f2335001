"""Files from llama.cpp's own converter and quantiser equal the models that they were made from."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from instep_core.checkpoint.gguf.header import read_header
from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.checkpoint.reader import FileCheckpoint
from instep_workers.loading.gguf_entries import gguf_entries
from instep_workers.loading.load import load_model
from instep_workers.startup.build import build_engine
from tests.support import llama_cpp
from tests.support.engines import GREEDY, Driver
from tests.support.gguf_files import answer_bits, logprobs
from tests.support.models import FAMILIES, TOKENIZER_SIZE, save_random_model
from tests.support.mxfp4_models import save_mxfp4_pair
from tests.support.vision import (
    SMALL_IMAGE_TOKEN,
    VISION_FAMILIES,
    image_prompt,
    save_vision_model,
)

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]

_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
_GEMMA3 = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16}
_NO_MAMBA = {
    "layer_types": ["full_attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
}
# The converter drops Mistral's and Qwen2's windows, and wants Mamba2's width a multiple of 64.
CASES = {name: (name, {}) for name in FAMILIES} | {
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "nemotron_h": ("nemotron_h", {"mamba_head_dim": 32}),
    "nemotron_h_latent": (
        "nemotron_h",
        {"mamba_head_dim": 32, "moe_latent_size": 24, "n_group": 3, "topk_group": 2},
    ),
    # Nor does it store SmolLM3's interval, or Gemma 3's pattern of layers and attention scale.
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    "gemma3": ("gemma3", _GEMMA3),
    "granite_shared": (
        "granite_moe",
        {"model_type": "granitemoeshared", "shared_intermediate_size": 56},
    ),
    "granite_hybrid_dense": ("granite_hybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granite_hybrid_without_mamba": ("granite_hybrid", _NO_MAMBA),
    "glm4_moe_lite": ("glm4_moe_lite", {"q_lora_rank": None}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3, "attention_bias": True}),
    "yarn": ("qwen3", {"rope_parameters": _YARN | {"original_max_position_embeddings": 2048}}),
    "wide": ("llama", {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}),
}


PREDICTING = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]


def add_prediction_layer(folder):
    """Each of those is published with one, and transformers does not save it."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    added = {
        f"mtp.layers.0.{name.partition('.layers.1.')[2]}": tensor * 2
        for name, tensor in tensors.items()
        if ".layers.1." in name
    }
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    added |= {f"mtp.{name}.weight": torch.randn(72) for name in norms}
    added["mtp.fc.weight"] = torch.randn(72, 144)
    save_file(tensors | added, folder / "model.safetensors")


def transpose_experts(folder):
    """As Qwen3-VL is published, and as the converter expects. transformers saves them upright."""
    tensors = load_file(folder / "model.safetensors")
    turned = {name: (t.mT if ".experts." in name else t).clone() for name, t in tensors.items()}
    save_file({name: t.contiguous() for name, t in turned.items()}, folder / "model.safetensors")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds each source as NAME, and its conversion as NAME.gguf."""
    llama_cpp.folder("LLAMA_CPP_SOURCE")
    root = tmp_path_factory.mktemp("converted")
    for name, (family, overrides) in CASES.items():
        save_random_model(root / name, family, **overrides)
    for name in PREDICTING:
        add_prediction_layer(root / name)
    llama_cpp.convert(*(in_float32(root / name, root / f"{name}.gguf") for name in CASES))
    return root


def in_float32(source, destination):
    return [source, "--outtype", "f32", "--outfile", destination]


@pytest.mark.parametrize("name", CASES)
def test_text_models(root, name):
    ours, expected = (logprobs(root / n, dtype="float32") for n in (f"{name}.gguf", name))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "qwen3_5", "lfm2", "gemma4"])
def test_fused_tensors(root, name):
    path = root / f"{name}-fused.gguf"
    llama_cpp.convert([*in_float32(root / name, path), "--fuse-qkv"])
    assert len(read_header(path).tensors) < len(read_header(root / f"{name}.gguf").tensors)
    assert answer_bits(path) == answer_bits(root / f"{name}.gguf")


def save_as_nvfp4(folder, destination):
    """Writes ModelOpt's layout to `destination`, and the floats that it means into `folder`."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values, chance = torch.cat([values, -values]), torch.Generator().manual_seed(0)
    floats = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        rows, inputs = floats[name].shape
        codes = torch.randint(16, (rows, inputs), generator=chance)
        scales = (50 + 50 * torch.rand(rows, inputs // 16, generator=chance)).to(
            torch.float8_e4m3fn
        )
        whole = 2e-4 * (1 + torch.rand((), generator=chance))
        floats[name] = values[codes] * scales.float().repeat_interleave(16, 1) * whole
        packed |= {
            name: (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8),
            f"{name}_scale": scales,
            f"{name}_scale_2": whole,
            name.replace(".weight", ".input_scale"): whole * 7,
        }
    save_file(floats, folder / "model.safetensors")
    shutil.copytree(folder, destination)
    save_file(packed, destination / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (destination / "config.json").write_text(json.dumps(config))
    return destination


@pytest.mark.parametrize(
    ("family", "shape"), [("llama", {}), ("qwen3_moe", {"moe_intermediate_size": 64})]
)
def test_nvfp4(tmp_path, family, shape):
    llama_cpp.folder("LLAMA_CPP_SOURCE")
    source = save_random_model(
        tmp_path / "source", family, **CASES["wide"][1], head_dim=32, **shape
    )
    path = tmp_path / "model.gguf"
    llama_cpp.convert(in_float32(save_as_nvfp4(source, tmp_path / "packed"), path))
    assert "blk.0.attn_q.scale" in read_header(path).tensors
    ours, expected = (logprobs(model, dtype="float32") for model in (path, source))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


def save_as_published(gemma3):
    """The converter knows only the tower's older names, and keeps the projection in float16."""
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(gemma3 / "model.safetensors").items()
    }
    projection = tensors["multi_modal_projector.mm_input_projection_weight"]
    projection.copy_(projection.half())
    save_file(tensors, gemma3 / "model.safetensors")


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_projectors(tmp_path, family):
    llama_cpp.folder("LLAMA_CPP_SOURCE")
    # As SmolVLM is published. Of Gemma's embeddings, the converter drops those without a token.
    change = {"vocab_size": TOKENIZER_SIZE + 3}
    if family == "idefics3":
        change = {"architectures": ["VLlama3ForCausalLM"]}
    if family == "gemma3":
        change |= _GEMMA3
    text = VISION_FAMILIES[family]["text_config"] | change
    source = save_vision_model(tmp_path / "source", family, tokenizer=True, text_config=text)
    if family == "gemma3":
        save_as_published(source)
    if family == "qwen3_vl_moe":
        transpose_experts(source)
    if family in PREDICTING:
        add_prediction_layer(source)
    converted, projector = tmp_path / "model.gguf", tmp_path / "mmproj.gguf"
    llama_cpp.convert(in_float32(source, converted), [*in_float32(source, projector), "--mmproj"])

    def scores(model, mmproj=None):
        config = EngineConfig(model=str(model), mmproj=mmproj, dtype="float32", cache_tokens=512)
        backend = CpuBackend()
        engine = Driver(build_engine(load_model(config, backend), backend, config)[0])
        saved = resolve_model(config.model, mmproj=mmproj).config
        image_token = saved.get("image_token_id") or saved["image_token_index"]
        tokens, spans = image_prompt(family)
        tokens = [image_token if token == SMALL_IMAGE_TOKEN else token for token in tokens]
        answer = engine.generate(tokens, replace(GREEDY, score_prompt=True), images=spans)
        return [score.logprob for score in (*answer.started.prompt_scores, *answer.scores)]

    ours = scores(converted, str(projector))
    np.testing.assert_allclose(ours, scores(source), rtol=0, atol=1e-4)
    if family.startswith("qwen3_vl"):
        # Without its projector, it is a text model of a type that no other test converts.
        assert answer_bits(converted) == answer_bits(source)


@pytest.mark.parametrize("family", PREDICTING)
def test_the_prediction_layer_comes_back_whole(root, family):
    files = resolve_model(str(root / f"{family}.gguf"))
    checkpoint = FileCheckpoint(gguf_entries(files.config, files.gguf, None))
    saved = load_file(root / family / "model.safetensors")
    torch.testing.assert_close(
        {name: checkpoint.read(name) for name in checkpoint.names if name.startswith("mtp.")},
        {name: tensor for name, tensor in saved.items() if name.startswith("mtp.")},
    )


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K"])
def test_types_that_only_llama_cpp_can_write(root, kind):
    path = root / f"wide-{kind}.gguf"
    llama_cpp.run("llama-quantize", "--pure", root / "wide.gguf", path, kind)
    assert resolve_model(str(path)).gguf.tensors["blk.0.attn_q.weight"].kind == kind
    assert np.abs(logprobs(path) - logprobs(path, dtype="float32")).mean() < 0.1


def test_gpt_oss_in_mxfp4(tmp_path):
    llama_cpp.folder("LLAMA_CPP_SOURCE")
    packed, path = save_mxfp4_pair(tmp_path)[0], tmp_path / "model.gguf"
    llama_cpp.convert(in_float32(packed, path))
    assert read_header(path).tensors["blk.0.ffn_gate_exps.weight"].kind == "MXFP4"
    assert answer_bits(path) == answer_bits(packed)
