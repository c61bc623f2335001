"""The sizes that small models share. Few are multiples of a vector, a panel or a block."""

from typing import Any

Settings = dict[str, Any]

HEADS = {"hidden_size": 72, "num_attention_heads": 6, "num_key_value_heads": 2}
DENSE = {**HEADS, "intermediate_size": 104, "num_hidden_layers": 2}
SLIDING, FULL = "sliding_attention", "full_attention"
EXPERTS = {"intermediate_size": 40, "num_local_experts": 6, "num_experts_per_tok": 3}
GRANITE_MULTIPLIERS = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.5,
}
