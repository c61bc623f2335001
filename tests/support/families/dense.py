"""Attention in every layer. Sizes are not multiples of a vector, a panel or a block."""

_SHAPE = {
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}

FAMILIES = {
    "llama": {"model_type": "llama", **_SHAPE},
    "mistral": {"model_type": "mistral", **_SHAPE, "head_dim": 16, "sliding_window": 40},
    "qwen2": {
        "model_type": "qwen2",
        **_SHAPE,
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", **_SHAPE, "head_dim": 80, "tie_word_embeddings": True},
}
