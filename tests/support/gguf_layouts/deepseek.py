"""gpt-oss, and the families that have DeepSeek's experts."""

import numpy as np

from tests.support.gguf_layouts.layout import Layout


def _yarn(config):
    rope = config.rope_parameters
    if rope["rope_type"] != "yarn":
        return {}
    return {
        ".rope.scaling.type": "yarn",
        ".rope.scaling.factor": rope["factor"],
        ".rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        ".rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0) or None,
    }


class GptOss(Layout, model_type="gpt_oss"):
    architecture = "gpt-oss"

    def tensors(self, saved):
        apart = {}
        for name, tensor in saved.items():
            if ".experts." in name:
                stem, bias, _ = name.partition("_bias")
                name = stem + (".bias" if bias else ".weight")
                tensor = tensor if bias else tensor.swapaxes(1, 2)
            if "gate_up" in name:
                apart[name.replace("gate_up", "gate")] = tensor[:, ::2]
                apart[name.replace("gate_up", "up")] = tensor[:, 1::2]
            else:
                apart[name.replace("sinks", "sinks.weight")] = tensor
        return super().tensors(apart)

    def settings(self):
        inner = {".expert_feed_forward_length": self.config.intermediate_size}
        return super().settings() | _yarn(self.config) | inner


class Glm4Moe(Layout, model_type="glm4_moe"):
    architecture = "glm4moe"

    def settings(self):
        config = self.config
        return super().settings() | {
            **_yarn(config),
            ".rope.dimension_count": self.head_size // 2,
            ".expert_shared_count": config.n_shared_experts,
            ".expert_group_count": config.n_group,
            ".expert_group_used_count": config.topk_group,
            ".expert_gating_func": 2,
        }


class DeepseekV3(Glm4Moe, model_type="deepseek_v3"):
    architecture = "deepseek2"

    def tensors(self, saved):
        saved, config = dict(saved), self.config
        for name in [name for name in saved if "kv_b_proj" in name]:
            heads = saved.pop(name).reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            keys, values = np.split(heads, [config.qk_nope_head_dim], 1)
            saved[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2)
            saved[name.replace("kv_b", "v_b")] = values
        return super().tensors(saved)

    def settings(self):
        config = self.config
        return super().settings() | {
            ".rope.dimension_count": config.qk_rope_head_dim,
            ".attention.head_count_kv": 1,
            ".attention.q_lora_rank": config.q_lora_rank,
            ".attention.kv_lora_rank": config.kv_lora_rank,
            ".attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            ".attention.value_length": config.kv_lora_rank,
            ".attention.key_length_mla": config.qk_head_dim,
            ".attention.value_length_mla": config.v_head_dim,
        }


class Glm4MoeLite(DeepseekV3, model_type="glm4_moe_lite"):
    """Its files are DeepSeek's."""
