"""GPTQ and AWQ checkpoints answer as the floats that they stand for, and damage is named."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_workers.check.models.vision import save_vision_weights
from instep_workers.checkpoint.quantized import as_floats
from instep_workers.loading.load import load_model
from tests.support.engines import SAMPLED, SMALL_VOCAB, fresh_engine, random_prompt
from tests.support.models import save_random_model, save_small_tokenizer
from tests.support.packed import WIDE, awq, gptq, open_checkpoint, save_packed
from tests.support.vision import SMALL_IMAGE_TOKEN

PROMPT = random_prompt(70)
UP = "model.layers.0.mlp.up_proj."
ACT_ORDER = gptq(desc_act=True, group_size=128)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = save_random_model(tmp_path_factory.mktemp("wide"), vocab_size=SMALL_VOCAB, **WIDE)
    save_small_tokenizer(folder, SMALL_VOCAB)
    return folder


def assert_answers_as_floats(packed, plain):
    expected = fresh_engine(plain, dtype="float32").prompt_logprobs(PROMPT)
    assert np.array_equal(fresh_engine(packed, dtype="float32").prompt_logprobs(PROMPT), expected)
    # The kernels round activations to 8 bits.
    assert 0 < np.abs(fresh_engine(packed).prompt_logprobs(PROMPT) - expected).mean() < 0.1


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    for end, new in change({n.removeprefix(UP): t for n, t in tensors.items()}).items():
        tensors[UP + end] = new
    kept = {name: t.clone().contiguous() for name, t in tensors.items() if t is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        (awq(), "I4Z_64"),
        (gptq(sym=True), "I4_64"),
        (gptq(checkpoint_format="gptq_v2", group_size=32), "I4Z_32"),
        (gptq(bits=8, group_size=-1), "I8Z_64"),
        (ACT_ORDER, "I4Z_64"),  # Its last group is short.
    ],
)
def test_a_checkpoint_answers_as_its_floats(tmp_path, wide, settings, kind):
    packed, plain = save_packed(wide, tmp_path / "packed", settings)
    assert open_checkpoint(packed).kind(f"{UP}weight") == kind
    assert_answers_as_floats(packed, plain)


@pytest.mark.parametrize(
    ("family", "shape", "matrix"),
    [
        (
            "phi3",
            {"hidden_size": 192, "intermediate_size": 128, "num_attention_heads": 16},
            "self_attn.qkv_proj",
        ),
        ("qwen2", WIDE, "self_attn.q_proj"),
        ("qwen3_moe", {**WIDE, "moe_intermediate_size": 128}, "mlp.experts.1.down_proj"),
    ],
)
def test_fused_projections_biases_and_experts(tmp_path, family, shape, matrix):
    source = save_random_model(tmp_path / "source", family, vocab_size=SMALL_VOCAB, **shape)
    packed, plain = save_packed(source, tmp_path / "packed", gptq(desc_act=True))
    assert open_checkpoint(packed).read(f"model.layers.1.{matrix}.weight").order is not None
    assert_answers_as_floats(packed, plain)


def test_the_text_part_of_a_vision_model(tmp_path):
    source = save_vision_weights(tmp_path / "source", "idefics3")
    chosen = re.compile(r".*text_model.*proj\.weight").fullmatch
    packed, plain = save_packed(source, tmp_path / "packed", awq(), chosen)
    assert any(name.endswith("qweight") for name in load_file(packed / "model.safetensors"))
    prompt = random_prompt(30, vocab=SMALL_IMAGE_TOKEN)
    ours, meant = (fresh_engine(each).prompt_logprobs(prompt) for each in (packed, plain))
    assert np.array_equal(ours, meant)


def test_rows_that_are_no_whole_blocks_keep_their_values(tmp_path):
    source = save_random_model(tmp_path / "source", vocab_size=SMALL_VOCAB)
    packed, plain = save_packed(source, tmp_path / "packed", gptq(desc_act=True))
    ours, meant = (open_checkpoint(folder).read(f"{UP}weight") for folder in (packed, plain))
    assert ours.shape[1] % 32 and torch.equal(as_floats(ours), meant)


def test_chunks_neighbours_hits_threads_and_drafts_change_no_bit(tmp_path, wide):
    model, _ = save_packed(wide, tmp_path / "packed", ACT_ORDER)
    sampling = replace(SAMPLED, max_tokens=40, logit_bias=((5, 9.0), (6, 9.0), (7, 9.0)))
    expected = fresh_engine(model).generate(PROMPT, sampling).bits

    driver = fresh_engine(model, step_tokens=23, threads=3, isa=supported_isas()[:2][-1])
    others = [random_prompt(3 + 7 * i, seed=i + 1) for i in range(4)]
    *_, crowded = driver.generate_all([*others, PROMPT], sampling)
    again = driver.generate(PROMPT, sampling)
    draft, _ = save_packed(wide, tmp_path / "draft", awq())
    drafted = fresh_engine(model, draft=draft, draft_tokens=3).generate(PROMPT, sampling)
    assert again.cached == len(PROMPT) - 1 and drafted.accepted and drafted.rejected
    assert crowded.bits == again.bits == drafted.bits == expected


def test_the_order_of_inputs_is_part_of_the_identity(tmp_path, wide):
    model, _ = save_packed(wide, tmp_path / "packed", ACT_ORDER)
    config = EngineConfig(model=str(model))
    edit(model, lambda t: {"qweight": torch.zeros_like(t["qweight"])})
    before = load_model(config, CpuBackend()).identity
    edit(model, lambda t: {"g_idx": t["g_idx"].flip(0)})
    assert load_model(config, CpuBackend()).identity != before


def test_settings_may_be_in_a_file_of_their_own(tmp_path, wide):
    model, _ = save_packed(wide, tmp_path / "packed", gptq())
    config = json.loads((model / "config.json").read_text())
    del config["quantization_config"]
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=r"config\.json has no quantization_config"):
        open_checkpoint(model)
    (model / "quantize_config.json").write_text('{"bits": 4, "group_size": 64, "sym": false}')
    assert open_checkpoint(model).kind(f"{UP}weight") == "I4Z_64"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda t: {"scales": None}, "it has no scales"),
        (lambda t: {"scales": t["scales"].T}, r"its scales has the shape \[320, 3\]"),
        (lambda t: {"scales": t["scales"][:2]}, "in 2 groups, which fits no scheme"),
        (lambda t: {"scales": t["scales"] / 0}, "a scale that is infinite"),
        (lambda t: {"qzeros": t["qzeros"][:, :30]}, "of 3 bits"),
        (lambda t: {"qzeros": t["qzeros"].long()}, "its qzeros is of type I64"),
        (lambda t: {"qzeros": t["qzeros"] + 0x11111111}, "zero points are not all 8"),
        (lambda t: {"qweight": t["qweight"].short()}, "no qweight of type I16"),
        (lambda t: {"qweight": t["qweight"].flatten()}, "expected a matrix"),
        (lambda t: {"g_idx": t["g_idx"] + 1}, "its g_idx does not assign 192 inputs"),
        (lambda t: {"weight": torch.ones(320, 192)}, "also stored unpacked"),
    ],
)
def test_damage_is_named_in_one_line(tmp_path, wide, change, complaint):
    only = f"{UP}weight".__eq__
    model, _ = save_packed(wide, tmp_path / "packed", gptq(sym=True), only)
    edit(model, change)
    with pytest.raises(ConfigError, match=f"^The quantised matrix {UP[:-1]} .*{complaint}.*$"):
        load_model(EngineConfig(model=str(model)), CpuBackend())
