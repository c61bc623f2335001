"""A GGUF file gives the answers of the model that it was made from."""

import logging
import re
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend
from instep_kernels.quantization.blocks import Blocks
from instep_workers.checkpoint.reader import FileCheckpoint
from instep_workers.hardware import host
from instep_workers.loading.gguf_entries import gguf_entries
from instep_workers.loading.load import load_model
from tests.support.gguf_files import (
    TOKENS,
    answer_bits,
    convert,
    fused,
    logprobs,
    stub_model,
    stub_projector,
)
from tests.support.models import FAMILIES, save_random_model

# GGUF has no setting for Qwen2's window, SmolLM3's interval or Gemma 3's attention scale.
CASES = {name: (name, {}) for name in FAMILIES} | {
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 16}),
    "granite_shared": (
        "granite_moe",
        {"model_type": "granitemoeshared", "shared_intermediate_size": 56},
    ),
    "granite_hybrid_dense": (
        "granite_hybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "nemotron_h_dense": ("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
}
# Rows of whole blocks, even of the types that hold 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}


def source(folder, family="llama", **overrides):
    return save_random_model(folder / "source", family, vocab_size=len(TOKENS), **overrides)


@pytest.fixture(scope="module")
def _wide(tmp_path_factory):
    return convert(source(tmp_path_factory.mktemp("wide"), attention_bias=True, **WIDE))


@pytest.fixture
def wide(_wide):
    return deepcopy(_wide)


class RecordingBackend(CpuBackend):
    def __init__(self):
        super().__init__()
        self.kinds = []

    def matrix(self, weight, bias=None, quantize=None):
        self.kinds.append(weight.kind if isinstance(weight, Blocks) else weight.dtype)
        return super().matrix(weight, bias, quantize)


def load(path, backend=None, **settings):
    return load_model(EngineConfig(model=str(path), **settings), backend or CpuBackend())


def kinds_loaded(path, **settings):
    load(path, backend := RecordingBackend(), **settings)
    return backend.kinds


def refusal(path, **settings):
    with pytest.raises(ConfigError) as caught:
        load(path, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rounded(contents, kind):
    """The floats that a file of this kind stands for."""
    kind = gguf.GGMLQuantizationType[kind]
    tensors = {
        name: gguf.dequantize(gguf.quantize(t, kind), kind) if t.ndim > 1 else t
        for name, t in contents.tensors.items()
    }
    return replace(contents, tensors=tensors)


@pytest.mark.parametrize("case", CASES)
def test_every_architecture_equals_its_source(tmp_path, case):
    family, overrides = CASES[case]
    folder = source(tmp_path, family, **overrides)
    path = convert(folder).write(tmp_path / "model.gguf")
    ours, expected = (logprobs(model, dtype="float32") for model in (path, folder))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"])
def test_blocks_stay_quantised_unless_floats_are_asked_for(tmp_path, wide, kind):
    path = wide.write(tmp_path / "blocks.gguf", kind)
    floats = rounded(wide, kind).write(tmp_path / "floats.gguf")
    assert set(kinds_loaded(path)) == set(kinds_loaded(path, quantize="q8_0")) == {kind}
    assert set(kinds_loaded(path, dtype="float32")) == {torch.float32}
    assert answer_bits(path, dtype="float32") == answer_bits(floats, dtype="float32")
    # What is left is the rounding of activations.
    assert np.abs(logprobs(path) - logprobs(floats)).mean() < 0.1


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_experts"])
def test_stacked_experts_stay_quantised(tmp_path, family):
    folder = source(tmp_path, family, **WIDE, moe_intermediate_size=32)
    contents = convert(folder)
    path = contents.write(tmp_path / "model.gguf", "Q8_0")
    experts = sum(len(tensor) for tensor in contents.tensors.values() if tensor.ndim == 3)
    assert kinds_loaded(path).count("Q8_0") > experts > 0
    assert np.median(np.abs(logprobs(path) - logprobs(folder))) < 0.15


def test_a_rare_type_becomes_q8_0_with_one_log_line(tmp_path, caplog):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    wide = convert(source(tmp_path, "llama", **shape))
    path = wide.write(tmp_path / "rare.gguf", "TQ2_0")
    with caplog.at_level(logging.WARNING):
        assert set(kinds_loaded(path)) == {"Q8_0"}
    (line,) = caplog.messages
    assert "16 TQ2_0" in line and "Q8_0" in line
    twice = rounded(wide, "TQ2_0").write(tmp_path / "twice.gguf", "Q8_0")
    assert answer_bits(path) == answer_bits(twice)


def test_a_type_that_other_releases_convert_marks_the_identity_where_it_is_kept(tmp_path, wide):
    path = wide.write(tmp_path / "small.gguf", "MXFP4")
    assert load(path).identity["kept"] == ["MXFP4"]
    assert "kept" not in load(path, dtype="float32").identity
    assert "kept" not in load(wide.write(tmp_path / "plain.gguf", "Q4_0")).identity


@pytest.mark.parametrize(
    "case", ["llama", "qwen2", "qwen3_moe", "qwen3_5", "lfm2", "nemotron_h", "gemma4"]
)
def test_fused_tensors_give_the_same_bits(tmp_path, case):
    family, overrides = CASES[case]
    apart = convert(source(tmp_path, family, **overrides | {"hidden_size": 96}))
    together = fused(apart)
    assert len(together.tensors) < len(apart.tensors)
    ours = answer_bits(together.write(tmp_path / "fused.gguf", "Q8_0"))
    assert ours == answer_bits(apart.write(tmp_path / "apart.gguf", "Q8_0"))


def test_a_fused_tensor_must_suit_the_heads(tmp_path, wide):
    wide.settings[".attention.head_count_kv"] = 64
    assert "attn_qkv" in refusal(fused(wide).write(tmp_path / "model.gguf"))


def in_nvfp4(contents):
    """Random NVFP4 blocks and scales for each matrix of a layer, and the floats that they mean."""
    chance, nvfp4 = np.random.default_rng(0), gguf.GGMLQuantizationType.NVFP4
    blocks, floats = dict(contents.tensors), dict(contents.tensors)
    for name, tensor in contents.tensors.items():
        if tensor.ndim == 1 or "gate_inp" in name or name == "token_embd.weight":
            continue
        data = chance.integers(0, 256, (*tensor.shape[:-1], tensor.shape[-1] // 64, 36), np.uint8)
        data[..., :4] = data[..., :4] % 16 + 96
        blocks[name] = data.reshape(*tensor.shape[:-1], -1)
        floats[name] = gguf.dequantize(blocks[name], nvfp4)
        scale = chance.uniform(2e-4, 6e-4, tensor.shape[:-2] or 1).astype(np.float32)
        stem = name.removesuffix("weight")
        blocks |= {f"{stem}scale": scale, f"{stem}input_scale": scale * 9}
        if f"{stem}scale" in floats:  # Gemma's router applies it to each expert's output.
            floats[f"{stem}scale"] = scale
        else:
            floats[name] *= scale.reshape(-1, *[1] * (tensor.ndim - 1))
    return replace(contents, tensors=blocks), replace(contents, tensors=floats)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma4_experts"])
def test_nvfp4_is_multiplied_by_its_scales(tmp_path, family):
    shape = WIDE | {"head_dim": 32} | ({} if family == "llama" else {"moe_intermediate_size": 64})
    if family == "gemma4_experts":
        shape |= {"global_head_dim": 64}
    contents = convert(source(tmp_path, family, **shape))
    for name in [name for name in contents.tensors if "gate_up" in name]:
        gate, up = np.split(contents.tensors.pop(name), 2, axis=1)
        contents.tensors |= {name.replace("_up", ""): gate, name.replace("gate_", ""): up}
    blocks, floats = in_nvfp4(contents)
    path, meant = blocks.write(tmp_path / "nvfp4.gguf"), floats.write(tmp_path / "floats.gguf")
    assert answer_bits(path, dtype="float32") == answer_bits(meant, dtype="float32")
    assert set(kinds_loaded(path)) == {"NVFP4", torch.float32}
    # What is left is the rounding of activations.
    assert np.median(np.abs(logprobs(path) - logprobs(meant))) < 0.05

    blocks.tensors["blk.0.attn_q.scale"] *= 2
    assert load(blocks.write(tmp_path / "other.gguf")).identity != load(path).identity


def test_a_scale_applies_to_blocks_of_any_type(tmp_path, wide):
    doubled = deepcopy(wide)
    doubled.tensors["blk.0.ffn_up.weight"] *= 2
    wide.tensors["blk.0.ffn_up.scale"] = np.array([2.0])
    for kind in ("F32", "Q8_0"):
        ours = answer_bits(wide.write(tmp_path / f"scaled-{kind}.gguf", kind))
        assert ours == answer_bits(doubled.write(tmp_path / f"doubled-{kind}.gguf", kind))


def test_splits_give_the_same_bits_and_identity(tmp_path, wide):
    whole = wide.write(tmp_path / "whole.gguf", "Q4_0")
    wide.write(tmp_path / "part.gguf", "Q4_0", split_tensors=12)
    member = tmp_path / "part-00002-of-00003.gguf"
    assert answer_bits(member) == answer_bits(whole)
    assert load(member).identity == load(whole).identity


def test_one_changed_block_changes_the_identity(tmp_path, wide):
    before = load(wide.write(tmp_path / "a.gguf", "Q4_0")).identity
    wide.tensors["blk.1.attn_q.weight"][-1, -1] += 9
    assert load(wide.write(tmp_path / "b.gguf", "Q4_0")).identity != before


def test_tied_embeddings_are_held_once(tmp_path, wide):
    untied = kinds_loaded(wide.write(tmp_path / "untied.gguf", "Q8_0"))
    del wide.tensors["output.weight"]
    assert len(kinds_loaded(wide.write(tmp_path / "tied.gguf", "Q8_0"))) == len(untied) - 1


def test_the_prediction_layer_is_kept_under_its_usual_names(tmp_path):
    contents = convert(source(tmp_path, "qwen3_5"))
    plain = answer_bits(contents.write(tmp_path / "plain.gguf"))
    contents.settings |= {".block_count": 4, ".nextn_predict_layers": 1}
    contents.tensors |= {
        "blk.3.nextn.eh_proj.weight": np.ones((72, 144)),
        "blk.3.nextn.hnorm.weight": np.full(72, 1.25),
        "blk.3.attn_q.weight": np.ones((384, 72)),
    }
    path = contents.write(tmp_path / "mtp.gguf")
    files = resolve_model(str(path))
    checkpoint = FileCheckpoint(gguf_entries(files.config, files.gguf, None))
    assert {name for name in checkpoint.names if name.startswith("mtp.")} == {
        "mtp.fc.weight",
        "mtp.pre_fc_norm_hidden.weight",
        "mtp.layers.0.self_attn.q_proj.weight",
    }
    assert set(checkpoint.read("mtp.pre_fc_norm_hidden.weight").tolist()) == {0.25}
    assert files.config["mtp_num_hidden_layers"] == 1
    assert answer_bits(path) == plain


@pytest.mark.parametrize("swapped", [False, True])
def test_an_early_projector_has_its_mlp_put_right(tmp_path, swapped):
    projector = stub_projector()
    if swapped:
        projector.tensors = {name: tensor.T for name, tensor in projector.tensors.items()}
    model = stub_model().write(tmp_path / "model.gguf")
    files = resolve_model(str(model), mmproj=str(projector.write(tmp_path / "mmproj.gguf")))
    entries = gguf_entries(files.config, files.gguf, files.projector)
    assert entries["model.vision_model.encoder.layers.0.mlp.fc1.weight"].stored.shape == (6, 4)
    assert files.config["vision_config"]["intermediate_size"] == 6


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda c: c.tensors.update({"blk.0.attn_sinks.weight": np.ones(4)}), "attn_sinks"),
        (lambda c: c.tensors.update({"output_norm.bias": np.ones(256)}), "model.norm.bias"),
        (lambda c: c.settings.update({".block_count": 1}), "model.layers.1."),
        (lambda c: c.settings.update({".block_count": 3}), "no tensor model.layers.2."),
        (lambda c: c.settings.update({".attention.key_length": 24}), "does not suit"),
        (lambda c: c.settings.update({".feed_forward_length": 128}), "calls for [128, 256]"),
    ],
)
def test_tensors_and_settings_must_agree(tmp_path, wide, change, expected):
    change(wide)
    assert expected in refusal(wide.write(tmp_path / "model.gguf"))


def test_safetensors_may_hold_only_harmless_extras(tmp_path, capsys):
    weights = source(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    count = len(tensors)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(6)
    save_file(tensors, weights)
    load(weights.parent)
    assert f"{count}/{count}" in capsys.readouterr().err.split("\r")[-1]

    save_file(tensors | {"model.layers.0.self_attn.q_norm.weight": torch.ones(12)}, weights)
    assert "model.layers.0.self_attn.q_norm.weight" in refusal(weights.parent)


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(tmp_path, wide, monkeypatch):
    path = wide.write(tmp_path / "model.gguf", "Q4_0")
    monkeypatch.setattr(host, "free_memory", lambda: 2**20)
    load(path)
    monkeypatch.delattr(FileCheckpoint, "read")
    assert re.search("need 4 MiB, but 1 MiB .* --dtype", refusal(path, dtype="float32"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("form", ["gguf", "safetensors"])
def test_memory_stays_near_the_size_of_the_file(tmp_path, form):
    shape = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8}
    model = source(tmp_path, **shape)
    size = (model / "model.safetensors").stat().st_size
    if form == "gguf":
        model = convert(model).write(tmp_path / "model.gguf", "Q8_0")
        size = model.stat().st_size
    warm_up = source(tmp_path / "small")
    command = [sys.executable, "-m", "tests.support.load_memory", warm_up, model]
    after, peak = map(int, subprocess.check_output(command).split())
    assert 0.9 * size < after <= peak < 1.25 * size
