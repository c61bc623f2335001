"""Small models of Llama's shape."""

from instep_workers.check.models.families.shapes import (
    DENSE,
    EXPERTS,
    GRANITE_MULTIPLIERS,
    Settings,
)

FAMILIES: dict[str, Settings] = {
    "llama": {"model_type": "llama", **DENSE},
    "mistral": {"model_type": "mistral", **DENSE, "head_dim": 16, "sliding_window": 40},
    "qwen2": {
        "model_type": "qwen2",
        **DENSE,
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", **DENSE, "head_dim": 80, "tie_word_embeddings": True},
    "smollm3": {"model_type": "smollm3", **DENSE, "no_rope_layer_interval": 2},
    "phi3": {
        "model_type": "phi3",
        **DENSE,
        "sliding_window": 40,
        "max_position_embeddings": 32768,
        "original_max_position_embeddings": 8192,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
            "short_factor": [1.0, 1.25, 1.5],
            "long_factor": [1.5, 3.0, 6.0],
        },
    },
    "mixtral": {"model_type": "mixtral", **DENSE, **EXPERTS},
    "granite": {"model_type": "granite", **DENSE, **GRANITE_MULTIPLIERS},
    "granite_moe": {"model_type": "granitemoe", **DENSE, **GRANITE_MULTIPLIERS, **EXPERTS},
}
