"""Families with convolutions or Mamba2 layers."""

import re

from tests.support.gguf_layouts.layout import Layout


class Lfm2(Layout, model_type="lfm2"):
    architecture = "lfm2"


class NemotronH(Layout, model_type="nemotron_h"):
    @property
    def architecture(self):
        return "nemotron_h_moe" if "moe" in self.config.layer_types else "nemotron_h"

    def change(self, name, tensor):
        tensor = super().change(name, tensor)
        if name.endswith(("A_log", ".D")):
            return tensor[:, None]
        if name.endswith("mixer.norm.weight"):
            return tensor.reshape(self.config.n_groups, -1)
        return tensor

    def settings(self):
        inner = self.config.mamba_num_heads * self.config.mamba_head_dim
        return super().settings() | {".ssm.inner_size": inner}


class Lfm2Moe(Layout, model_type="lfm2_moe"):
    architecture = "lfm2moe"

    def rename(self, name, names):
        name = name.replace("expert_bias", "expert_bias.bias")
        return super().rename(
            re.sub(r"model\.(.*)mlp\.experts", r"\1feed_forward.experts", name), names
        )
