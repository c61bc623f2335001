"""Qwen3 with experts in place of its MLPs."""

from instep_kernels.mixer_ops import Routing
from instep_workers.checkpoint.gguf_names import LAYER_NAMES, TensorNames, mlp_names
from instep_workers.layers.decoder import Layer
from instep_workers.layers.experts import RoutedExperts
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.qwen import Qwen3


class Qwen3Moe(Qwen3):
    """Qwen3-MoE's builder."""

    def window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        config = self.config
        sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
        if not sparse or index in config.mlp_only_layers:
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
