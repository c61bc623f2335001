"""Recurrent and expert models: their variants, their checkpoints' forms, and chats on them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_kernels.batch import NO_SLOT
from instep_kernels.reference.backend import ReferenceBackend
from instep_kernels.reference.ops import ReferenceOps
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.types.messages import Message
from instep_workers.startup.build import start_engine
from tests.support.engines import (
    GREEDY,
    SAMPLED,
    SMALL_VOCAB,
    Driver,
    fresh_engine,
    random_prompt,
)
from tests.support.models import FAMILIES, randomize, save_random_model
from tests.support.oracle import load_oracle, oracle_logprobs
from tests.support.vision import VISION_FAMILIES

PROMPT = random_prompt(150)
BOUND = 1e-3
RECURRENT = ["lfm2", "nemotron_h", "qwen3_5"]


def logprobs(model):
    return fresh_engine(model, dtype="float32").prompt_logprobs(PROMPT)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


VARIANTS = {
    "lfm2-biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
    "lfm2-width-as-given": ("lfm2", {"block_auto_adjust_ff_dim": False}),
    "lfm2-width-multiplied": ("lfm2", {"block_ffn_dim_multiplier": 1.3}),
    "nemotron-latent": ("nemotron_h", {"moe_latent_size": 20, "norm_topk_prob": False}),
    "nemotron-groups": ("nemotron_h", {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}),
    "nemotron-biases": ("nemotron_h", {"use_bias": True, "mlp_bias": True, "use_conv_bias": False}),
    "nemotron-step-limits": ("nemotron_h", {"time_step_limit": [0.5, 1.5]}),
    "qwen3_moe-dense-layer": ("qwen3_moe", {"mlp_only_layers": [0], "intermediate_size": 50}),
    "qwen3_moe-plain-scores": ("qwen3_moe", {"norm_topk_prob": False}),
    "qwen3_moe-window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 24}),
}


@pytest.mark.parametrize(("family", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_variants_agree_with_transformers(tmp_path, family, settings):
    save_random_model(tmp_path, family, vocab_size=SMALL_VOCAB, **settings)
    expected = oracle_logprobs(load_oracle(tmp_path), PROMPT)
    assert np.abs(logprobs(tmp_path) - expected).max() < BOUND


@pytest.mark.parametrize("tied", [False, True])
def test_the_text_part_of_a_multimodal_qwen3_5(tmp_path, tied):
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config={**FAMILIES["qwen3_5"], "vocab_size": SMALL_VOCAB},
        vision_config=VISION_FAMILIES["qwen3_5_moe"]["vision_config"].copy(),
        tie_word_embeddings=tied,
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    randomize(model)
    model.save_pretrained(tmp_path)
    assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) != tied
    assert np.abs(logprobs(tmp_path) - oracle_logprobs(model, PROMPT)).max() < BOUND


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_moe"])
def test_stacked_experts_give_the_same_bits(small_model, family, tmp_path):
    load_oracle(small_model(family)).save_pretrained(tmp_path, save_original_format=False)
    assert any(
        name.endswith("experts.down_proj") for name in load_file(tmp_path / "model.safetensors")
    )
    assert logprobs(tmp_path).tolist() == logprobs(small_model(family)).tolist()


def test_tiled_value_heads(small_model, tmp_path):
    original, settings = small_model("qwen3_5"), FAMILIES["qwen3_5"]
    key_heads, size = settings["linear_num_key_heads"], settings["linear_value_head_dim"]
    heads = torch.arange(settings["linear_num_value_heads"]).view(key_heads, -1).T.flatten()
    values = (heads[:, None] * size + torch.arange(size)).flatten()
    unmoved = 2 * key_heads * settings["linear_key_head_dim"]
    mixed = torch.cat([torch.arange(unmoved), unmoved + values])
    orders = {"in_proj_qkv": mixed, "conv1d": mixed, "in_proj_z": values, "out_proj": values}
    orders |= dict.fromkeys(["in_proj_a", "in_proj_b", "A_log", "dt_bias"], heads)
    tensors = load_file(original / "model.safetensors")
    for name, tensor in tensors.items():
        for part, order in orders.items():
            if f"linear_attn.{part}" in name:
                tensors[name] = tensor.index_select(int(part == "out_proj"), order)

    for tiled in (True, False):
        folder = shutil.copytree(original, tmp_path / str(tiled))
        save_file(tensors, folder / "model.safetensors")
        edit_config(folder, value_heads_tiled=tiled)
        assert (np.abs(logprobs(folder) - logprobs(original)).max() < BOUND) == tiled


def test_an_activation_that_the_convolution_lacks_is_refused(small_model, tmp_path):
    folder = shutil.copytree(small_model("nemotron_h"), tmp_path / "model")
    edit_config(folder, mamba_hidden_act="relu2")
    with pytest.raises(ConfigError, match=r"'relu2'.*expected silu"):
        fresh_engine(folder)


@pytest.mark.parametrize(
    ("family", "op"),
    [
        *((family, "convolve") for family in RECURRENT),
        ("nemotron_h", "mamba2"),
        ("qwen3_5", "gated_delta"),
    ],
)
def test_the_bound_catches_a_dropped_state(small_model, family, op, monkeypatch):
    """One kind of op forgets its state between two chunks, and everything else keeps its own."""
    model = small_model(family)
    config = EngineConfig(model=str(model), dtype="float32", cache_tokens=512, step_tokens=100)
    expected = oracle_logprobs(load_oracle(model), PROMPT)

    def worst():
        driver = Driver(start_engine(config, ReferenceBackend())[0])
        return np.abs(driver.prompt_logprobs(PROMPT) - expected).max()

    assert worst() < BOUND
    remembering = getattr(ReferenceOps, op)

    def forgetting(ops, *arguments):
        batch = replace(ops.batch, state_reads=np.full_like(ops.batch.state_reads, NO_SLOT))
        return remembering(ReferenceOps(batch, ops.cache), *arguments)

    monkeypatch.setattr(ReferenceOps, op, forgetting)
    assert worst() > 10 * BOUND


class Chats:
    """Chats on one engine, each checked against a cold run."""

    def __init__(self, model, sampling):
        files = resolve_model(str(model))
        self._template = ChatTemplate.load(files, load_tokenizer(files))
        self._model, self._sampling = model, replace(sampling, max_tokens=8)
        self._driver = fresh_engine(model)

    def send(self, *texts):
        roles = ("user", "assistant")
        chat = self._template.render([Message(roles[i % 2], text) for i, text in enumerate(texts)])
        answer = self._driver.generate(chat.tokens, self._sampling, message_ends=chat.message_ends)
        assert answer.bits == fresh_engine(self._model).generate(chat.tokens, self._sampling).bits
        return chat, answer


@pytest.fixture(scope="module", params=RECURRENT)
def chat_model(request, tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(params=[GREEDY, SAMPLED], ids=["greedy", "sampled"])
def chats(request, chat_model):
    return Chats(chat_model, request.param)


def test_one_chat_then_another_then_the_first_again(chats):
    chat, first = chats.send("Hi")
    _, other = chats.send("Name a fruit")
    _, again = chats.send("Hi")
    assert again.bits == first.bits != other.bits
    assert again.cached == len(chat.tokens) - 1


def test_the_same_chat_twice_then_a_history_that_differs_from_the_answer(chats):
    chat, first = chats.send("Name a fruit")
    assert first.cached == 0
    assert chats.send("Name a fruit")[1].cached == len(chat.tokens) - 1

    turn, second = chats.send("Name a fruit", "A pear.", "And another?")
    assert turn.tokens[len(chat.tokens)] != first.tokens[0]
    assert chat.message_ends[-1] <= second.cached <= len(chat.tokens)

    _, edited = chats.send("Name a fruit", "A pear.", "Why that one?")
    assert turn.message_ends[-2] <= edited.cached < turn.message_ends[-1]
