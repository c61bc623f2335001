"""Small models of gpt-oss, and of the families that have DeepSeek's experts."""

from instep_workers.check.models.families.shapes import DENSE, EXPERTS, HEADS, Settings

_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 1024}
_ROUTED = {
    **DENSE,
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}
LATENT = {
    **_ROUTED,
    "num_key_value_heads": HEADS["num_attention_heads"],
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}

FAMILIES: dict[str, Settings] = {
    "gpt_oss": {
        "model_type": "gpt_oss",
        **HEADS,
        **EXPERTS,
        "num_hidden_layers": 2,
        "head_dim": 16,
        "sliding_window": 20,
        "rope_parameters": {**_YARN, "rope_theta": 500.0, "truncate": False},
    },
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        **LATENT,
        "n_group": 3,
        "topk_group": 2,
        "n_shared_experts": 2,
        "rope_parameters": {**_YARN, "rope_theta": 500.0, "mscale": 0.8, "mscale_all_dim": 0.8},
    },
    "glm4_moe": {
        "model_type": "glm4_moe",
        **_ROUTED,
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "glm4_moe_lite": {"model_type": "glm4_moe_lite", **LATENT},
}
