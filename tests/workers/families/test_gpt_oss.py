"""gpt-oss: its special features, its MXFP4 experts, its end tokens and its real sizes."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_workers.loading.source import ModelSource
from instep_workers.sharding.shard import Shard
from tests.support.engines import SAMPLED, SMALL_VOCAB, fresh_engine
from tests.support.family_checks import (
    BOUND,
    PROMPT,
    assert_builds_at_full_size,
    assert_dropping_fails,
    distance,
    edited_copy,
)
from tests.support.gguf_files import logprobs
from tests.support.large_configs import GPT_OSS_20B, GPT_OSS_120B
from tests.support.models import FAMILIES, save_random_model
from tests.support.mxfp4_models import save_mxfp4_pair
from tests.support.plans import GIB, planner

YARN = FAMILIES["gpt_oss"]["rope_parameters"]


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """Its gates often pass the published limit of 7."""
    folder = tmp_path_factory.mktemp("loud")
    model = save_random_model(folder / "quiet", "gpt_oss", vocab_size=SMALL_VOCAB)
    changes = {"gate_up_proj": lambda x: x * 3, "down_proj": lambda x: x / 9}
    return edited_copy(model, folder / "loud", tensors=changes)


def test_clamped_gates_agree_with_transformers(loud):
    assert distance(loud, loud) < BOUND


@pytest.mark.parametrize(
    ("settings", "tensors"),
    [
        ({"swiglu_limit": 1e9}, None),
        ({"swiglu_alpha": 1.0}, None),
        ({"sliding_window": 1000}, None),
        ({"rope_parameters": YARN | {"truncate": True}}, None),
        (None, {"sinks": lambda x: x - 100}),
        (None, {"router.bias": torch.zeros_like}),
        (None, {"gate_up_proj_bias": torch.zeros_like}),
        (None, {"down_proj_bias": torch.zeros_like}),
        (None, {"o_proj.bias": torch.zeros_like}),
    ],
)
def test_dropping_a_feature_fails(loud, tmp_path, settings, tensors):
    assert_dropping_fails(loud, tmp_path, settings, tensors)


def test_mxfp4_experts_stay_in_their_format(tmp_path):
    packed, meant = save_mxfp4_pair(tmp_path, vocab_size=SMALL_VOCAB)
    assert distance(packed, meant) < BOUND
    source = ModelSource(resolve_model(str(packed)), EngineConfig(model=str(packed)))
    assert source.weights(Shard())["MXFP4"] == 2 * 6 * 3 * 64 * 64
    assert source.weights(Shard(tp_size=2))["MXFP4"] == 6 * 3 * 64 * 64
    assert 0 < np.median(np.abs(logprobs(packed) - logprobs(meant))) < 0.1
    lone, chunked = (fresh_engine(packed, step_tokens=n).generate(PROMPT, SAMPLED) for n in (99, 7))
    assert lone.bits == chunked.bits


def test_a_tool_call_ends_an_answer_and_a_message_does_not(tmp_path):
    """The first release lists only `<|return|>`."""
    save_random_model(tmp_path, "gpt_oss", vocab_size=SMALL_VOCAB)
    tokenizer = Tokenizer(WordLevel({"word": 0}, unk_token="word"))
    tokenizer.add_special_tokens(["<|end|>", "<|return|>", "<|call|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2]}))
    assert load_tokenizer(resolve_model(str(tmp_path))).end_token_ids == {2, 3}


@pytest.mark.parametrize(("config", "billions"), [(GPT_OSS_20B, 20.9), (GPT_OSS_120B, 116.8)])
def test_published_sizes(config, billions):
    assert_builds_at_full_size(config, billions)


def test_a_plan_counts_four_bits_for_an_expert():
    """The published files have 12.8 GiB."""
    plan = planner(GPT_OSS_20B, "l4").plan(1)
    assert plan.fits and plan.sliding_window == 128
    assert 12.8 * GIB < plan.weight_bytes < 1.25 * 12.8 * GIB
