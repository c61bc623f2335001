"""Granite: a Llama with four multipliers, perhaps with experts and with Mamba2 layers."""

import math
from collections.abc import Sequence
from dataclasses import replace

from instep_kernels.mixer_ops import Routing
from instep_workers.checkpoint.gguf_names import (
    LAYER_NAMES,
    TensorNames,
    mamba2_names,
    mlp_names,
)
from instep_workers.layers.decoder import Decoder, Layer
from instep_workers.layers.experts import ExpertNames, RoutedExperts
from instep_workers.layers.mamba2 import Mamba2Mixer, Mamba2Settings
from instep_workers.layers.transformer import (
    GatedMlp,
    scaled_by,
)
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.llama_like import LlamaLike

_EXPERT_NAMES = ExpertNames(
    router="router.layer", experts=None, gate_up="input_linear.weight", down="output_linear.weight"
)


class Granite(LlamaLike):
    """Dense Granite's builder."""

    def decoder(self) -> Decoder:
        plain = super().decoder()
        widen = scaled_by(self.config.embedding_multiplier)
        # The head is linear, and its input is far narrower than the logits.
        narrow = scaled_by(1 / self.config.logits_scaling)
        return replace(
            plain,
            embed=lambda ctx: widen(ctx, plain.embed(ctx)),
            head=lambda ctx, x: plain.head(ctx, narrow(ctx, x)),
        )

    def branches(self, index: int, layer: WeightLoader) -> list[list[Layer]]:
        damp = scaled_by(self.config.residual_multiplier)
        return [[*branch, damp] for branch in super().branches(index, layer)]

    def mixer(self, index: int, layer: WeightLoader) -> Layer:
        return self.attention(index, layer["self_attn"], scale=self.config.attention_multiplier)


class GraniteMoe(Granite):
    """The builder of a Granite with experts, with an MLP that they share, or with both."""

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        config, shared = self.config, self._shared_mlp(layer)
        if shared and not config.num_local_experts:
            return shared
        routing = Routing(chosen=config.num_experts_per_tok, renormalize=True)
        shape = config.num_local_experts, self.hidden, config.intermediate_size
        return RoutedExperts(
            layer["block_sparse_moe"],
            *shape,
            routing,
            self.activation,
            names=_EXPERT_NAMES,
            shared=shared,
        )

    def _shared_mlp(self, layer: WeightLoader) -> Layer | None:
        if not (inner := getattr(self.config, "shared_intermediate_size", 0)):
            return None
        if "shared_mlp.input_linear.weight" not in layer:
            return self.mlp(layer["mlp"], inner)  # GGUF files keep the gate apart.
        names = "input_linear", "input_linear", "output_linear"
        return GatedMlp(layer["shared_mlp"], self.hidden, inner, names, self.activation)


class GraniteHybrid(GraniteMoe):
    """Granite 4's builder. Most layers are Mamba2, and attention may have no positions."""

    def mixer(self, index: int, layer: WeightLoader) -> Layer:
        config = self.config
        if config.layer_types[index] != "linear_attention":
            return super().mixer(index, layer)
        least, most = config.time_step_limit or (0.0, math.inf)
        settings = Mamba2Settings(
            hidden=self.hidden,
            heads=config.mamba_n_heads,
            head_size=config.mamba_d_head,
            groups=config.mamba_n_groups,
            state_size=config.mamba_d_state,
            taps=config.mamba_d_conv,
            activation=config.hidden_act,
            step_limits=(least, most),
            epsilon=config.rms_norm_eps,
        )
        return Mamba2Mixer(settings, layer["mamba"])

    def positions(self, index: int) -> Sequence[Layer]:
        return [self.rotary] if self.config.position_embedding_type == "rope" else []


GGUF_NAMES = TensorNames(
    inner={
        **LAYER_NAMES,
        **mlp_names("mlp", "_shexp"),
        **mamba2_names("mamba"),
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_up_exps": "block_sparse_moe.input_linear",
        "ffn_gate_exps": "block_sparse_moe.{}.gate_proj",
        "ffn_up_exps": "block_sparse_moe.{}.up_proj",
        "ffn_down_exps": "block_sparse_moe.output_linear",
    },
    paired_rows=True,
)
