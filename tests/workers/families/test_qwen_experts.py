"""Qwen3.5-MoE and Qwen3-Next: their shared expert, fused projections and published sizes."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support.engines import SMALL_VOCAB
from tests.support.family_checks import (
    BOUND,
    assert_builds_at_full_size,
    assert_dropping_fails,
    distance,
)
from tests.support.models import save_random_model


def _ungrouped(*sizes):
    """The rows that a reader would take who thought each part whole, not grouped by key head."""
    return lambda weight: torch.cat(
        [part.flatten(0, 1) for part in weight.unflatten(0, (2, -1)).split(sizes, 1)]
    )


TENSORS = {
    "qwen3_5_moe-shared-gate": {"shared_expert_gate.weight": torch.zeros_like},
    "qwen3_next-shared-gate": {"shared_expert_gate.weight": torch.zeros_like},
    "qwen3_next-fused-heads": {"in_proj_qkvz.weight": _ungrouped(18, 18, 72, 72)},
    "qwen3_next-fused-rates": {"in_proj_ba.weight": _ungrouped(3, 3)},
}
SETTINGS = {"qwen3_next-renormalising": {"norm_topk_prob": False}}


@pytest.mark.parametrize("case", [*SETTINGS, *TENSORS])
def test_dropping_a_feature_fails_the_bound(small_model, tmp_path, case):
    model = small_model(case.partition("-")[0])
    assert_dropping_fails(model, tmp_path, SETTINGS.get(case), TENSORS.get(case))


def test_qwen3_next_with_a_dense_layer_and_raw_scores(tmp_path):
    variant = {"mlp_only_layers": [0], "intermediate_size": 48, "norm_topk_prob": False}
    save_random_model(tmp_path, "qwen3_next", vocab_size=SMALL_VOCAB, **variant)
    assert distance(tmp_path, tmp_path) < BOUND


def test_qwen3_next_80b_a3b():
    """transformers' defaults are this model's. The count leaves out its MTP layer."""
    assert_builds_at_full_size({"model_type": "qwen3_next", "rope_theta": 10000000}, 79.7)


def test_qwen3_5_35b_a3b():
    config = {"model_type": "qwen3_5_moe", "vision_config": {"out_hidden_size": 2048}}
    assert_builds_at_full_size(config, 35.1, AutoModelForImageTextToText)
