"""Gemma's families."""

import re

import numpy as np

from tests.support.gguf_layouts.layout import Layout


class Gemma4(Layout, model_type="gemma4_text"):
    architecture = "gemma4"

    def tensors(self, saved):
        pairs = self.config.per_layer_config["full_attention"].head_dim // 2
        divisors = np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
        return super().tensors(saved) | {"rope_freqs.weight": divisors}

    def rename(self, name, names):
        if found := re.search(r"(\d+)\.router\.(per_expert_)?scale", name):
            return f"blk.{found[1]}.{'ffn_down_exps' if found[2] else 'ffn_gate_inp'}.scale"
        return super().rename(name, names)

    def settings(self):
        config = self.config
        layers = [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
        wide = config.num_kv_shared_layers * config.use_double_wide_mlp
        widths = [1] * (len(layers) - wide) + [2] * wide
        return super().settings() | {
            ".attention.key_length": layers[-1].head_dim,
            ".attention.key_length_swa": layers[0].head_dim,
            ".attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            ".attention.sliding_window_pattern": ["sliding" in t for t in config.layer_types],
            ".feed_forward_length": [config.intermediate_size * width for width in widths],
            ".expert_used_count": config.top_k_experts,
        }


class Gemma3(Layout, model_type="gemma3_text"):
    architecture = "gemma3"

    def change(self, name, tensor):
        return tensor + 1 if name.endswith("norm.weight") else tensor

    def settings(self):
        sliding = ["sliding" in kind for kind in self.config.layer_types]
        return super().settings() | {".attention.sliding_window_pattern": sliding}
