"""Recurrent layers and experts. Few sizes are multiples of a vector, a panel or a block."""

_SHAPE = {"hidden_size": 72, "num_attention_heads": 6, "num_key_value_heads": 2}

FAMILIES = {
    "lfm2": {
        "model_type": "lfm2",
        **_SHAPE,
        "intermediate_size": 150,
        "block_multiple_of": 8,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
    },
    "nemotron_h": {
        "model_type": "nemotron_h",
        **_SHAPE,
        "head_dim": 16,
        "hybrid_override_pattern": "ME*M-",
        "intermediate_size": 104,
        "mamba_num_heads": 4,
        "mamba_head_dim": 24,
        "n_groups": 2,
        "ssm_state_size": 18,
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "moe_shared_expert_intermediate_size": 56,
        "routed_scaling_factor": 2.5,
    },
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        **_SHAPE,
        "head_dim": 32,
        "intermediate_size": 104,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 18,
        "linear_value_head_dim": 24,
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **_SHAPE,
        "head_dim": 16,
        "num_hidden_layers": 2,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
}
