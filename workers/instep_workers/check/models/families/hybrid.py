"""Small models with convolutions or Mamba2 layers."""

from instep_workers.check.models.families.shapes import (
    EXPERTS,
    FULL,
    GRANITE_MULTIPLIERS,
    HEADS,
    Settings,
)

FAMILIES: dict[str, Settings] = {
    "lfm2": {
        "model_type": "lfm2",
        **HEADS,
        "intermediate_size": 150,
        "block_multiple_of": 8,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
    },
    "nemotron_h": {
        "model_type": "nemotron_h",
        **HEADS,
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
    "lfm2_moe": {
        "model_type": "lfm2_moe",
        **HEADS,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "layer_types": ["conv", FULL],
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
    },
    # One group of heads, as published, so that ranks must share it.
    "granite_hybrid": {
        "model_type": "granitemoehybrid",
        **HEADS,
        **EXPERTS,
        **GRANITE_MULTIPLIERS,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", FULL],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 56,
        "mamba_n_heads": 6,
        "mamba_d_state": 18,
        "mamba_chunk_size": 32,
    },
}
