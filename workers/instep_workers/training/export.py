"""A trained head in the layout of the speculators library."""

import json

import safetensors.torch
import torch

from instep_workers.training.head import EPSILON, ROPE_THETA, TrainableHead
from instep_workers.training.student import DEPTH
from instep_workers.training.teacher import Teacher

_LAYER_PARTS = {
    "layers.0": ("input_layernorm", "hidden_norm", "post_attention_layernorm"),
    "layers.0.self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "layers.0.mlp": ("gate_proj", "up_proj", "down_proj"),
}


def head_files(
    head: TrainableHead, teacher: Teacher, model: str, architectures: object
) -> dict[str, bytes]:
    """The embedding is left out: a server borrows the target's."""
    return {
        "model.safetensors": safetensors.torch.save(_tensors(head, teacher), {"format": "pt"}),
        "config.json": json.dumps(_config(head, teacher, model, architectures), indent=2).encode(),
    }


@torch.no_grad()
def _tensors(head: TrainableHead, teacher: Teacher) -> dict[str, torch.Tensor]:
    weights = {
        f"{prefix}.{name}.weight": head.get_parameter(f"{name}.weight")
        for prefix, names in _LAYER_PARTS.items()
        for name in names
    } | {
        "fc.weight": head.fc.weight * head.feature_scales,
        "norm.weight": head.norm.weight,
        "lm_head.weight": head.output,
    }
    return {name: weight.to(torch.bfloat16) for name, weight in weights.items()} | {
        "d2t": head.vocabulary - torch.arange(len(head.vocabulary)),
        "t2d": torch.isin(torch.arange(teacher.vocab_size), head.vocabulary),
    }


def _config(
    head: TrainableHead, teacher: Teacher, model: str, architectures: object
) -> dict[str, object]:
    heads = teacher.hidden_size // head.head_size
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DEPTH}],
            "verifier": {"name_or_path": model, "architectures": architectures},
        },
        "dtype": "bfloat16",
        "draft_vocab_size": len(head.vocabulary),
        "target_hidden_size": teacher.hidden_size,
        # Our own key: without it, a deeper model of the same width would take this head.
        "target_num_hidden_layers": teacher.layer_count,
        "eagle_aux_hidden_state_layer_ids": teacher.layers,
        "norm_before_residual": True,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": teacher.vocab_size,
            "hidden_size": teacher.hidden_size,
            "intermediate_size": head.up_proj.out_features,
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": head.head_size,
            "max_position_embeddings": teacher.max_context,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            # Readers built on transformers 4 know only this spelling.
            "rope_theta": ROPE_THETA,
            "tie_word_embeddings": False,
        },
    }
