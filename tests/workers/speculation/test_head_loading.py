"""Heads load from GGUF as from their folders, and one that does not fit is refused."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check.models.heads import add_mtp, save_assistant, save_eagle3
from instep_workers.check.models.text import save_target
from instep_workers.loading.load import load_model
from instep_workers.speculation.sources import load_draft_source
from tests.support.eagle3_reference import Eagle3Reference
from tests.support.engines import fresh_engine, random_prompt
from tests.support.gguf_files import TOKENS, Contents, convert
from tests.support.models import save_random_model
from tests.support.proposals import drafting_engine, record

EAGLE3_NAMES = {
    "fc": "fc",
    "norm": "output_norm",
    "lm_head": "output",
    "input_norm": "enc.output_norm",
    "input_layernorm": "blk.0.attn_norm",
    "hidden_norm": "blk.0.attn_norm_2",
    "post_attention_layernorm": "blk.0.ffn_norm",
    "self_attn.o_proj": "blk.0.attn_output",
    **{f"self_attn.{x}_proj": f"blk.0.attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"blk.0.ffn_{x}" for x in ("gate", "up", "down")},
}


def refused(target, draft, words, **settings):
    with pytest.raises(ConfigError, match=words):
        fresh_engine(target, draft=draft, **settings)


def test_eagle3_from_gguf(llama, tmp_path):
    folder = save_eagle3(tmp_path / "head", llama, norm_before_fc=True, norm_before_residual=True)
    saved = Eagle3Reference(folder).tensors
    tensors = {f"{theirs}.weight": saved[ours].numpy() for ours, theirs in EAGLE3_NAMES.items()}
    for name in ("blk.0.attn_q.weight", "blk.0.attn_k.weight"):
        tensors[name] = tensors[name].reshape(-1, 2, 10, 144).swapaxes(1, 2).reshape(-1, 144)
    tensors["d2t"] = np.flatnonzero(saved["t2d"])
    settings = {
        ".block_count": 1,
        ".context_length": 8192,
        ".vocab_size": len(saved["t2d"]),
        ".embedding_length": 72,
        ".feed_forward_length": 88,
        ".attention.head_count": 4,
        ".attention.head_count_kv": 2,
        ".attention.key_length": 20,
        ".attention.layer_norm_rms_epsilon": 1e-5,
        ".rope.freq_base": 500.0,
        ".target_layers": [2, 0, 1],
        ".norm_before_fc": True,
        ".norm_before_residual": True,
    }
    path = Contents("eagle3", settings, tensors).write(tmp_path / "head.gguf")
    ours, theirs = (record(drafting_engine(llama, d), random_prompt(20))[1] for d in (path, folder))
    assert [proposal.bits for proposal in ours] == [proposal.bits for proposal in theirs]
    with pytest.raises(ConfigError, match="give this one with --draft"):
        resolve_model(str(path))


@pytest.mark.parametrize("pair", ["eagle3-dense", "mtp-hybrid", "assistant-vision"])
def test_a_head_is_quantised_with_its_target(saved_pair, pair):
    target, draft = map(str, saved_pair(pair))
    config, backend = EngineConfig(model=target, draft=draft, quantize="q8_0"), CpuBackend()
    loaded = load_model(config, backend)
    backend.matrix = Mock(wraps=backend.matrix)
    load_draft_source(config, loaded, backend)
    assert {call.args[2] for call in backend.matrix.call_args_list} == {"q8_0"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"layer": {"hidden_size": 48}}, "hidden size is 48, but this model's is 72"),
        ({"layer": {"vocab_size": 300}}, "vocabulary size is 300, but this model's is 211"),
        ({"target_num_hidden_layers": 1}, "layer count is 1, but this model's is 2"),
        ({"layer": {"num_hidden_layers": 2}}, "has 2 layers; expected 1"),
        ({"layer": {"model_type": "gpt2"}}, "of type 'gpt2'"),
        ({"ids": (2, 16, 29)}, r"layers \[2, 16, 29\], but the model has 2 layers"),
        ({"ids": None}, r"layers \[2, 1, -1\], but the model has 2 layers"),
        ({"ids": 3}, "configuration of .* is not valid"),
        ({"ids": (0, 1)}, r"fc.weight .* \[72, 216\]; its configuration calls for \[72, 144\]"),
    ],
)
def test_an_eagle3_head_for_another_model(llama, tmp_path, settings, words):
    refused(llama, save_eagle3(tmp_path / "head", llama, **settings), words)


def test_draft_layers_that_cannot_be_used(llama, tmp_path):
    head = save_eagle3(tmp_path / "head", llama)
    refused(llama, head, "names 2 layers, but .* reads 3", draft_layers=(0, 1))
    refused(llama, head, "the model has 2 layers", draft_layers=(0, 1, 3))
    refused(llama, "ngram", "is for Eagle3 heads", draft_layers=(0, 1, 2))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {"d2t": t["t2d"].nonzero().flatten()}, "different tokens below 211"),
        (lambda t: {"d2t": -torch.arange(len(t["d2t"]))}, "different tokens below 211"),
        (lambda t: {"t2d": t["t2d"].roll(1)}, "other tokens than its t2d"),
        (lambda t: {"input_norm.weight": torch.ones(216)}, "input_norm.weight', for which"),
    ],
    ids=["ids-for-offsets", "repeats", "another-mask", "a-norm-without-its-flag"],
)
def test_eagle3_tensors_that_disagree(llama, tmp_path, change, words):
    weights = save_eagle3(tmp_path / "head", llama) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | change(tensors), weights)
    refused(llama, weights.parent, words)


def test_a_pickle_is_never_run(llama, tmp_path):
    class MakesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    weights = save_eagle3(tmp_path / "head", llama, "original") / "pytorch_model.bin"
    whole = weights.read_bytes()
    torch.save({"fc.weight": MakesFile()}, weights)
    refused(llama, weights.parent, "could run code")
    assert not (tmp_path / "ran").exists()
    torch.save([torch.zeros(1)], weights)
    refused(llama, weights.parent, "does not map names to tensors")
    weights.write_bytes(whole[:-100])
    refused(llama, weights.parent, "is damaged")


def test_mtp_from_a_file_of_its_own(llama, tmp_path):
    model = convert(save_random_model(tmp_path / "source", "qwen3_5", vocab_size=len(TOKENS)))
    chance = np.random.default_rng(0)
    layer = {n.replace("blk.1.", "blk.3."): t for n, t in model.tensors.items() if "blk.1." in n}
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        layer[f"blk.3.nextn.{norm}.weight"] = chance.uniform(0.5, 1.5, 72)
    layer["blk.3.nextn.eh_proj.weight"] = chance.normal(0, 0.1, (72, 144))
    settings = model.settings | {".block_count": 4, ".nextn_predict_layers": 1}
    outer = {name: tensor for name, tensor in model.tensors.items() if "blk." not in name}
    head = Contents("qwen35", settings, outer | layer)
    whole = replace(head, tensors=model.tensors | layer).write(tmp_path / "whole.gguf")
    target, path = model.write(tmp_path / "m.gguf"), head.write(tmp_path / "mtp-m.gguf")

    apart, together = (
        [guess.bits for guess in record(drafting_engine(*pair), random_prompt(29))[1]]
        for pair in ((target, path), (whole, "mtp"))
    )
    assert apart and apart == together
    refused(llama, path, "needs a family with an MTP layer")
    head.tensors["token_embd.weight"] = np.ones((len(TOKENS), 64))
    refused(
        target, head.write(tmp_path / "mtp-n.gguf"), "hidden size is 64, but this model's is 72"
    )


def test_mtp_needs_one_layer_in_the_checkpoint(llama, small_model, tmp_path):
    refused(llama, "mtp", "needs a family with an MTP layer, and .* is a llama")
    refused(small_model("qwen3_5"), "mtp", "needs the tensors of an MTP layer")
    refused(add_mtp(save_target(tmp_path, "qwen3_5"), layers=2), "mtp", "has 2 layers; expected 1")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backbone_hidden_size": 64}, "hidden size is 64, but this model's is 72"),
        ({"text": {"vocab_size": 300}}, "vocabulary size is 300, but this model's is 211"),
        ({"text": {"global_head_dim": 32}}, "full_attention is 32, but this model's is 24"),
        ({"text": {"num_key_value_heads": 4}}, "sliding_attention is 4, but this model's is 2"),
    ],
)
def test_an_assistant_for_another_model(llama, small_model, tmp_path, settings, words):
    gemma = small_model("gemma4")
    refused(gemma, save_assistant(tmp_path, gemma, **settings), words)
    refused(llama, tmp_path, "is not a Gemma 4 model")
