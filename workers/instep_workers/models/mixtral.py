"""Mixtral: Mistral with experts in place of its MLPs."""

from instep_kernels.mixer_ops import Routing
from instep_workers.checkpoint.gguf_names import LAYER_NAMES, TensorNames, expert_names
from instep_workers.layers.decoder import Layer
from instep_workers.layers.experts import ExpertNames, RoutedExperts
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.llama_like import Windowed

_NAMES = ExpertNames(gate="w1", up="w3", down="w2")


class Mixtral(Windowed):
    """Mixtral's builder."""

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        config = self.config
        routing = Routing(chosen=config.num_experts_per_tok, renormalize=True)
        shape = config.num_local_experts, self.hidden, config.intermediate_size
        return RoutedExperts(
            layer["block_sparse_moe"], *shape, routing, self.activation, names=_NAMES
        )


GGUF_NAMES = TensorNames(
    inner={**LAYER_NAMES, **expert_names("block_sparse_moe", ("w1", "w3", "w2"))}, paired_rows=True
)
