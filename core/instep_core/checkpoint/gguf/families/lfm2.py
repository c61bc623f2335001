"""The settings of LFM2's files."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    layers_with,
    norm_epsilon,
    rope_parameters,
)


def _mixers(file: GgufFile) -> Config:
    return {
        "layer_types": ["full_attention" if a else "conv" for a in layers_with(file, "attn_q")],
        "conv_L_cache": file.size(".shortconv.l_cache"),
        "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in file.tensors),
        "norm_eps": norm_epsilon(file),
        "rope_parameters": rope_parameters(file),
    }


def lfm2(file: GgufFile) -> Config:
    return _mixers(file) | {
        "model_type": "lfm2",
        "intermediate_size": file.shape("blk.0.ffn_up.weight", 2)[0],
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_moe(file: GgufFile) -> Config:
    dense = sum(layers_with(file, "ffn_up"))
    return _mixers(file) | {
        "model_type": "lfm2_moe",
        "intermediate_size": file.shape("blk.0.ffn_up.weight", 2)[0] if dense else 1,
        "num_dense_layers": dense,
        "num_experts": file.size(".expert_count"),
        "num_experts_per_tok": file.size(".expert_used_count"),
        "moe_intermediate_size": file.size(".expert_feed_forward_length"),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in file.tensors),
        "routed_scaling_factor": file.find(".expert_weights_scale", float) or 1.0,
        # Not stored. It holds for every published model, and llama.cpp assumes it too.
        "norm_topk_prob": True,
    }
