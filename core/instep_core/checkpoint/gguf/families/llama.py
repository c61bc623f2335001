"""The settings of llama files, which Mistral and Mixtral also use, and of SmolLM3's."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    common_config,
    dense_config,
)


def llama(file: GgufFile) -> Config:
    # Unlike Llama's class, Mistral's allows heads that do not divide the hidden size.
    window = file.find(".attention.sliding_window", int) or None
    if experts := file.get(".expert_count", int, 0):
        return dense_config(file, "mixtral") | {
            "sliding_window": window,
            "num_local_experts": experts,
            "num_experts_per_tok": file.size(".expert_used_count"),
        }
    common = common_config(file)
    if window or common["hidden_size"] % common["num_attention_heads"]:
        return dense_config(file, "mistral") | {"sliding_window": window}
    return dense_config(file, "llama")


def smollm3(file: GgufFile) -> Config:
    # Not stored. It holds for every published model, and llama.cpp assumes it too.
    return dense_config(file, "smollm3") | {"no_rope_layer_interval": 4}
