"""Small Qwen models with experts or the gated delta rule."""

from instep_workers.check.models.families.shapes import HEADS, Settings

FAMILIES: dict[str, Settings] = {
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        **HEADS,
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
        **HEADS,
        "head_dim": 16,
        "num_hidden_layers": 2,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
}
