"""The settings of Qwen's files."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    dense_config,
    layers_with,
)


def qwen2(file: GgufFile) -> Config:
    return dense_config(file, "qwen2")


def qwen3(file: GgufFile) -> Config:
    return dense_config(file, "qwen3")


def qwen3_moe(file: GgufFile) -> Config:
    return dense_config(file, "qwen3_moe") | {
        "num_experts": file.size(".expert_count"),
        "num_experts_per_tok": file.size(".expert_used_count"),
        "moe_intermediate_size": file.size(".expert_feed_forward_length"),
        "mlp_only_layers": [i for i, dense in enumerate(layers_with(file, "ffn_up")) if dense],
        # Not stored. It holds for every published model, and llama.cpp assumes it too.
        "norm_topk_prob": True,
    }


def qwen35(file: GgufFile) -> Config:
    value_heads = file.size(".ssm.time_step_rank")
    return dense_config(file, "qwen3_5_text") | {
        "layer_types": [
            "full_attention" if full else "linear_attention" for full in layers_with(file, "attn_q")
        ],
        "linear_conv_kernel_dim": file.size(".ssm.conv_kernel"),
        "linear_key_head_dim": file.size(".ssm.state_size"),
        "linear_num_key_heads": file.size(".ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.size(".ssm.inner_size") // value_heads,
        # The order also runs along quantised rows, where it cannot be undone.
        "value_heads_tiled": True,
        "mtp_num_hidden_layers": file.block_count - file.layer_count,
    }
