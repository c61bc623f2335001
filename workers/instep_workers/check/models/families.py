"""The settings of each architecture. Few sizes are multiples of a vector, a panel or a block."""

from typing import Any

Settings = dict[str, Any]

_DENSE_SHAPE = {
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}

_DENSE: dict[str, Settings] = {
    "llama": {"model_type": "llama", **_DENSE_SHAPE},
    "mistral": {"model_type": "mistral", **_DENSE_SHAPE, "head_dim": 16, "sliding_window": 40},
    "qwen2": {
        "model_type": "qwen2",
        **_DENSE_SHAPE,
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", **_DENSE_SHAPE, "head_dim": 80, "tie_word_embeddings": True},
}

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA_SHAPE = {
    "model_type": "gemma4_text",
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "global_head_dim": 24,
    "sliding_window": 24,
    "final_logit_softcapping": 5.0,
}
_LARGE_GEMMA = {
    **_GEMMA_SHAPE,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}

# Full layers have wider heads than sliding ones, and fewer of them.
_GEMMA: dict[str, Settings] = {
    "gemma4": _LARGE_GEMMA,
    "gemma4_shared": {
        **_GEMMA_SHAPE,
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 20,
        # Enough for the largest vocabulary that tests use.
        "vocab_size_per_layer_input": 49280,
    },
    "gemma4_experts": {
        **_LARGE_GEMMA,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
}

_HYBRID_SHAPE = {"hidden_size": 72, "num_attention_heads": 6, "num_key_value_heads": 2}

_HYBRID: dict[str, Settings] = {
    "lfm2": {
        "model_type": "lfm2",
        **_HYBRID_SHAPE,
        "intermediate_size": 150,
        "block_multiple_of": 8,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
    },
    "nemotron_h": {
        "model_type": "nemotron_h",
        **_HYBRID_SHAPE,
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
        **_HYBRID_SHAPE,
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
        **_HYBRID_SHAPE,
        "head_dim": 16,
        "num_hidden_layers": 2,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
}

FAMILIES = _DENSE | _GEMMA | _HYBRID
