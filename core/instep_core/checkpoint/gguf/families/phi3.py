"""The settings of Phi-3's and Phi-4's files."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import Config, common_config, dense_config


def phi3(file: GgufFile) -> Config:
    config, head_size = dense_config(file, "phi3"), common_config(file)["head_dim"]
    original = file.size(".rope.scaling.original_context_length", file.size(".context_length"))
    if "rope_factors_long.weight" in file.tensors:
        pairs = file.size(".rope.dimension_count", head_size) // 2
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "factor": file.size(".context_length") / original,
            "original_max_position_embeddings": original,
            "attention_factor": file.get(".rope.scaling.attn_factor", float, 1.0),
            "long_factor": file.floats("rope_factors_long.weight", pairs),
            "short_factor": file.floats("rope_factors_short.weight", pairs),
        }
    return config | {
        "original_max_position_embeddings": original,
        "sliding_window": file.find(".attention.sliding_window", int) or None,
    }
