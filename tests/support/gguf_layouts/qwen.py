"""Qwen's families."""

import numpy as np

from tests.support.gguf_layouts.layout import Layout


class Qwen2(Layout, model_type="qwen2"):
    architecture = "qwen2"


class Qwen3(Layout, model_type="qwen3"):
    architecture = "qwen3"


class Qwen3Moe(Layout, model_type="qwen3_moe"):
    architecture = "qwen3moe"


class Qwen3Next(Layout, model_type="qwen3_next"):
    """As the first converters wrote it, with its projections still fused."""

    architecture = "qwen3next"

    def change(self, name, tensor):
        tensor = super().change(name, tensor)
        if "shared_expert_gate" in name:
            return tensor[0]
        return tensor + 1 if name.endswith("norm.weight") and "linear_attn" not in name else tensor

    def settings(self):
        config = self.config
        return super().settings() | {
            ".ssm.conv_kernel": config.linear_conv_kernel_dim,
            ".ssm.state_size": config.linear_key_head_dim,
            ".ssm.group_count": config.linear_num_key_heads,
            ".ssm.time_step_rank": config.linear_num_value_heads,
            ".ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            ".rope.dimension_count": config.head_dim // 4,
            ".expert_shared_feed_forward_length": getattr(
                config, "shared_expert_intermediate_size", None
            ),
        }


class Qwen35(Qwen3Next, model_type="qwen3_5_text"):
    architecture = "qwen35"

    def change(self, name, tensor):
        tensor = super().change(name, tensor)
        return _tile_value_heads(self.config, name, tensor) if "linear_attn" in name else tensor


class Qwen35Moe(Qwen35, model_type="qwen3_5_moe_text"):
    architecture = "qwen35moe"


def _tile_value_heads(config, name, tensor):
    if ".norm." in name:
        return tensor
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    axis = 1 if "out_proj" in name else 0
    order = np.arange(tensor.shape[axis])
    values = order[-heads * config.linear_value_head_dim :]
    values[:] = values.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).flatten()
    return tensor.take(order, axis)
