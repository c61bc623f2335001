"""The settings of llama files, which Mistral and Mixtral also use."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    common_config,
    dense_config,
)
from instep_core.errors import ConfigError


def llama(file: GgufFile) -> Config:
    if file.get(".expert_count", int, 0):
        raise ConfigError(
            f"{file.path} is a llama with experts, as Mixtral is, which is not supported."
        )
    # Unlike Llama's class, Mistral's allows heads that do not divide the hidden size.
    window = file.find(".attention.sliding_window", int) or None
    common = common_config(file)
    if window or common["hidden_size"] % common["num_attention_heads"]:
        return dense_config(file, "mistral") | {"sliding_window": window}
    return dense_config(file, "llama")
