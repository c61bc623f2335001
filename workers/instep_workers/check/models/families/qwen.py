"""Small Qwen models with experts, the gated delta rule or images."""

from instep_workers.check.models.families.shapes import DENSE, HEADS, Settings

_HYBRID = {
    **HEADS,
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 24,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_HYBRID_EXPERTS = {
    **_HYBRID,
    **_EXPERTS,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 56,
}

FAMILIES: dict[str, Settings] = {
    "qwen3_5": {"model_type": "qwen3_5_text", **_HYBRID, "intermediate_size": 104},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **_HYBRID_EXPERTS},
    "qwen3_next": {"model_type": "qwen3_next", **_HYBRID_EXPERTS},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **HEADS,
        **_EXPERTS,
        "head_dim": 16,
        "num_hidden_layers": 2,
        "norm_topk_prob": True,
    },
}

# A token is 12 pixels across, as the small Gemma 4's, so that both take the same images.
_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 6,
    "num_position_embeddings": 49,
    "out_hidden_size": HEADS["hidden_size"],
}
_DEEPSTACK = {**_TOWER, "deepstack_visual_indexes": [0, 1]}
# So slow a fall in frequency that every pair turns noticeably within a small image.
_ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
_VL = {**DENSE, "head_dim": 16, "rope_parameters": {**_ROPE, "mrope_section": [5, 2, 1]}}
_PARTLY = {**_ROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}

VISION_FAMILIES: dict[str, Settings] = {
    "qwen3_vl": {"model_type": "qwen3_vl", "text_config": _VL, "vision_config": _DEEPSTACK},
    "qwen3_vl_moe": {
        "model_type": "qwen3_vl_moe",
        "text_config": {**_VL, **_EXPERTS},
        "vision_config": _DEEPSTACK,
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": {**_HYBRID_EXPERTS, "rope_parameters": _PARTLY},
        "vision_config": {**_TOWER, "depth": 1},
    },
}
