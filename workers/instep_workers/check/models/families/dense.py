"""Small models with attention and an MLP in every layer."""

from instep_workers.check.models.families.shapes import DENSE, Settings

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
}
