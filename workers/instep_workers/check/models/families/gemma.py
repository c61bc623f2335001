"""Small Gemma models."""

from instep_workers.check.models.families.shapes import DENSE, FULL, SLIDING, Settings

_GEMMA_SHAPE = {
    "model_type": "gemma4_text",
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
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


# Gemma 4's full layers have wider heads than sliding ones, and fewer of them.
FAMILIES: dict[str, Settings] = {
    "gemma4": _LARGE_GEMMA,
    "gemma4_shared": {
        **_GEMMA_SHAPE,
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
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
    "gemma3": {
        "model_type": "gemma3_text",
        **DENSE,
        "head_dim": 16,
        "layer_types": [SLIDING, FULL],
        "sliding_window": 12,
        "query_pre_attn_scalar": 24,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        },
    },
}
