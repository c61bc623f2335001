"""Granite's families."""

import numpy as np

from tests.support.gguf_layouts.layout import Layout


class Granite(Layout, model_type="granite"):
    architecture = "granite"
    paired_rows = True

    def settings(self):
        return super().settings() | {
            ".attention.scale": self.config.attention_multiplier,
            ".embedding_scale": self.config.embedding_multiplier,
            ".residual_scale": self.config.residual_multiplier,
            ".logit_scale": self.config.logits_scaling,
        }


class GraniteMoe(Granite, model_type="granitemoe"):
    architecture = "granitemoe"

    def tensors(self, saved):
        own = [name for name in saved if name.endswith("put_linear.weight")]
        tensors = super().tensors({name: t for name, t in saved.items() if name not in own})
        for name in own:
            ending = "_shexp" if self.config.num_local_experts else ""
            ending = ending if "shared_mlp" in name else "_exps"
            parts = ("gate", "up") if "input" in name else ("down",)
            for part, tensor in zip(parts, np.split(saved[name], len(parts), -2), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}{ending}.weight"] = tensor
        return tensors


class GraniteMoeShared(GraniteMoe, model_type="granitemoeshared"):
    pass


class GraniteHybrid(GraniteMoe, model_type="granitemoehybrid"):
    architecture = "granitehybrid"

    def change(self, name, tensor):
        tensor = super().change(name, tensor)
        if name.endswith("mamba.norm.weight"):
            return tensor.reshape(self.config.mamba_n_groups, -1)
        return tensor[:, None] if name.endswith(("A_log", ".D")) else tensor

    def settings(self):
        config = self.config
        return super().settings() | {
            ".rope.scaling.finetuned": config.position_embedding_type == "rope",
            ".ssm.conv_kernel": config.mamba_d_conv,
            ".ssm.state_size": config.mamba_d_state,
            ".ssm.group_count": config.mamba_n_groups,
            ".ssm.time_step_rank": config.mamba_n_heads,
            ".ssm.inner_size": config.mamba_n_heads * config.mamba_d_head,
        }
