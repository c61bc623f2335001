"""The settings of the files of DeepSeek-V3, Kimi K2 and GLM-4.5, which route experts alike."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import Config, common_config, dense_config, layers_with
from instep_core.errors import ConfigError

_SIGMOID = 2
_GATINGS = {1: "softmax", 3: "softmax after selection"}
# Most of DeepSeek-V3's files are older than the keys for its groups, and are known by their
# number of experts and their width.
_V3_SHAPE, _V3_GROUPS = (256, 7168), (8, 4)


def deepseek2(file: GgufFile) -> Config:
    if file.find(".attention.temperature_scale", float):
        raise _refusal(file, "attention whose temperature grows, as Mistral Large 3's does")
    config, heads = dense_config(file, "deepseek_v3"), common_config(file)["num_attention_heads"]
    rope, rotated = config["rope_parameters"], file.size(".rope.dimension_count")
    rope.pop("partial_rotary_factor", None)
    if tenth := file.find(".rope.scaling.yarn_log_multiplier", float):
        # Only `mscale_all_dim` is stored. The two are equal in every published model.
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * tenth, 6)

    def head_size(part: str) -> int:
        """Files that keep `attn_kv_b` whole have it under the plain key."""
        return file.find(f".attention.{part}_length_mla", int) or file.size(
            f".attention.{part}_length"
        )

    return (
        config
        | _experts(file)
        | {
            "num_key_value_heads": heads,
            "head_dim": rotated,
            "q_lora_rank": file.find(".attention.q_lora_rank", int) or None,
            "kv_lora_rank": file.size(".attention.kv_lora_rank"),
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": head_size("key") - rotated,
            "v_head_dim": head_size("value"),
        }
    )


def glm4_moe(file: GgufFile) -> Config:
    if f"{file.architecture}.rope.dimension_sections" in file.metadata:
        raise _refusal(file, "rotary sections for images, as GLM-4.5V has")
    config = dense_config(file, "glm4_moe") | _experts(file)
    # transformers' default for this family is 0.5.
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {"use_qk_norm": any(layers_with(file, "attn_q_norm"))}


def _experts(file: GgufFile) -> Config:
    # A converter leaves the key out if config.json does. Only the sigmoid has a bias.
    biased = any(name.endswith(".exp_probs_b.bias") for name in file.tensors)
    if (gating := file.find(".expert_gating_func", int) or (_SIGMOID if biased else 1)) != _SIGMOID:
        name = _GATINGS.get(gating, f"function {gating}")
        raise _refusal(file, f"experts scored by {name}, as in DeepSeek-V2, and not by a sigmoid")
    count = file.size(".expert_count")
    groups = _V3_GROUPS if (count, common_config(file)["hidden_size"]) == _V3_SHAPE else (1, 1)
    return {
        "n_routed_experts": count,
        "n_shared_experts": file.get(".expert_shared_count", int, 0),
        "num_experts_per_tok": file.size(".expert_used_count"),
        "moe_intermediate_size": file.size(".expert_feed_forward_length"),
        "first_k_dense_replace": sum(layers_with(file, "ffn_up")),
        "n_group": file.find(".expert_group_count", int) or groups[0],
        "topk_group": file.find(".expert_group_used_count", int) or groups[1],
        "norm_topk_prob": file.get(".expert_weights_norm", bool, False),
        "routed_scaling_factor": file.find(".expert_weights_scale", float) or 1.0,
    }


def _refusal(file: GgufFile, feature: str) -> ConfigError:
    return ConfigError(f"{file.path} has {feature}. That variant is not supported.")
