"""The settings of Nemotron-H's files."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    norm_epsilon,
)


def nemotron_h(file: GgufFile) -> Config:
    def mixer(layer: int) -> str:
        for tensor, letter in {"ssm_in": "M", "attn_q": "*", "ffn_gate_inp": "E"}.items():
            if f"blk.{layer}.{tensor}.weight" in file.tensors:
                return letter
        return "-"

    pattern = "".join(map(mixer, range(file.layer_count)))
    heads = file.size(".ssm.time_step_rank")
    config = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": norm_epsilon(file),
        "mamba_num_heads": heads,
        "mamba_head_dim": file.size(".ssm.inner_size") // heads,
        "ssm_state_size": file.size(".ssm.state_size"),
        "n_groups": file.size(".ssm.group_count"),
        "conv_kernel": file.size(".ssm.conv_kernel"),
        "use_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in file.tensors),
    }
    if "-" in pattern:
        config["intermediate_size"] = file.shape(f"blk.{pattern.index('-')}.ffn_up.weight", 2)[0]
    if "E" in pattern:
        config |= {
            "n_routed_experts": file.size(".expert_count"),
            "num_experts_per_tok": file.size(".expert_used_count"),
            "moe_intermediate_size": file.size(".expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": file.size(".expert_shared_feed_forward_length"),
            "moe_latent_size": file.find(".moe_latent_size", int) or None,
            "n_group": file.find(".expert_group_count", int) or 1,
            "topk_group": file.find(".expert_group_used_count", int) or 1,
            "norm_topk_prob": file.get(".expert_weights_norm", bool, False),
            "routed_scaling_factor": file.find(".expert_weights_scale", float) or 1.0,
        }
    return config
