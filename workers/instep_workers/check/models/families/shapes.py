"""The sizes that small models share. Few are multiples of a vector, a panel or a block."""

from typing import Any

Settings = dict[str, Any]

HEADS = {"hidden_size": 72, "num_attention_heads": 6, "num_key_value_heads": 2}
DENSE = {**HEADS, "intermediate_size": 104, "num_hidden_layers": 2}
SLIDING, FULL = "sliding_attention", "full_attention"
