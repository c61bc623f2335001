"""The small models are scaled so that a family fails without what sets it apart from Llama."""

import pytest
import torch

from instep_kernels.mixer_ops import Routing
from instep_workers.check.models.families.shapes import FULL, GRANITE_MULTIPLIERS
from instep_workers.models import granite, mixtral
from tests.support.engines import SMALL_VOCAB
from tests.support.family_checks import BOUND, assert_dropping_fails, distance
from tests.support.models import FAMILIES, save_random_model

_PHI_ROPE, _GEMMA_ROPE = (FAMILIES[name]["rope_parameters"] for name in ("phi3", "gemma3"))
_PLAIN_GRANITE = dict.fromkeys(GRANITE_MULTIPLIERS, 1.0) | {"attention_multiplier": 12**-0.5}

SETTINGS = {
    "smollm3-layers-without-positions": {"no_rope_layers": [1, 1]},
    **{f"granite-{name}": {name: value} for name, value in _PLAIN_GRANITE.items()},
    "granite_hybrid-no-positions": {"position_embedding_type": "rope"},
    "granite_hybrid-residual": {"residual_multiplier": 1.0},
    "phi3-window": {"sliding_window": None},
    "phi3-factors": {"rope_parameters": _PHI_ROPE | {"short_factor": [1.0] * 3}},
    "phi3-longrope-scale": {"rope_parameters": _PHI_ROPE | {"attention_factor": 1.0}},
    "lfm2_moe-renormalising": {"norm_topk_prob": False},
    "gemma3-scale": {"query_pre_attn_scalar": 16},
    "gemma3-window": {"sliding_window": 100},
    "gemma3-two-rotaries": {"rope_parameters": dict.fromkeys(_GEMMA_ROPE, _GEMMA_ROPE[FULL])},
}


def _halves_swapped(weight):
    return weight.roll(weight.shape[-2] // 2, -2)


TENSORS = {
    "granite_moe-gate-before-up": {"input_linear.weight": _halves_swapped},
    "granite_hybrid-shared-mlp": {"shared_mlp.output_linear.weight": torch.zeros_like},
    "granite_hybrid-memory": {"A_log": lambda logs: logs + 10},
    "phi3-gate-before-up": {"gate_up_proj.weight": _halves_swapped},
    "lfm2_moe-selection-bias": {"expert_bias": torch.zeros_like},
    "gemma3-norms-add-one": {"k_norm.weight": lambda weight: weight - 1},
    "gemma3-norm-after-the-mlp": {"post_feedforward_layernorm.weight": torch.zeros_like},
}


@pytest.mark.parametrize("case", [*SETTINGS, *TENSORS])
def test_dropping_a_feature_fails_the_bound(small_model, tmp_path, case):
    model = small_model(case.partition("-")[0])
    assert_dropping_fails(model, tmp_path, SETTINGS.get(case), TENSORS.get(case))


@pytest.mark.parametrize(("family", "module"), [("mixtral", mixtral), ("granite_moe", granite)])
def test_the_chosen_scores_must_be_renormalised(small_model, tmp_path, monkeypatch, family, module):
    """No setting turns it off."""
    monkeypatch.setattr(module, "Routing", lambda chosen, **_: Routing(chosen=chosen))
    assert_dropping_fails(small_model(family), tmp_path)


VARIANTS = {
    "smollm3-sliding": {"use_sliding_window": True, "sliding_window": 20},
    "mixtral-sliding": {"sliding_window": 20},
    "granite_moe-shared": {"model_type": "granitemoeshared", "shared_intermediate_size": 56},
    "granite_hybrid-dense": {
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
    },
    "lfm2_moe-unbiased": {"use_expert_bias": False, "routed_scaling_factor": 2.0},
    "gemma3-capped": {"final_logit_softcapping": 2.0},
}


@pytest.mark.parametrize("case", VARIANTS)
def test_a_variant_agrees_with_transformers(tmp_path, case):
    save_random_model(tmp_path, case.partition("-")[0], vocab_size=SMALL_VOCAB, **VARIANTS[case])
    assert distance(tmp_path, tmp_path) < BOUND
