"""Qwen3 with experts in place of its MLPs."""

from instep_kernels.mixer_ops import Routing
from instep_workers.checkpoint.gguf_names import LAYER_NAMES, TensorNames, mlp_names
from instep_workers.layers.decoder import Layer, ModelConfig
from instep_workers.layers.experts import RoutedExperts
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.qwen import Qwen3


def has_experts(config: ModelConfig, index: int) -> bool:
    """Whether the layer `index` of a Qwen3-MoE or a Qwen3-Next has experts in place of an MLP."""
    in_step = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    return bool(in_step and index not in config.mlp_only_layers)


class Qwen3Moe(Qwen3):
    """Qwen3-MoE's builder."""

    def window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        config = self.config
        if not has_experts(config, index):
            return super().feed_forward(index, layer)
        routing = Routing(chosen=config.num_experts_per_tok, renormalize=config.norm_topk_prob)
        shape = config.num_experts, self.hidden, config.moe_intermediate_size
        return RoutedExperts(layer["mlp"], *shape, routing, self.activation)


GGUF_NAMES = TensorNames(
    inner={
        **LAYER_NAMES,
        **mlp_names("mlp.experts.{}", "_exps"),
        "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
        "ffn_gate_inp": "mlp.gate",
    },
)
