"""The settings of LFM2's files."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    layers_with,
    norm_epsilon,
    rope_parameters,
)


def lfm2(file: GgufFile) -> Config:
    return {
        "model_type": "lfm2",
        "layer_types": ["full_attention" if a else "conv" for a in layers_with(file, "attn_q")],
        "intermediate_size": file.shape("blk.0.ffn_up.weight", 2)[0],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": file.size(".shortconv.l_cache"),
        "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in file.tensors),
        "norm_eps": norm_epsilon(file),
        "rope_parameters": rope_parameters(file),
    }
