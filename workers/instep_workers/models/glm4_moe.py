"""GLM-4.5 and its successors, which have DeepSeek's experts and MTP layer."""

from instep_workers.layers.decoder import ModelConfig
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models import deepseek_v3


class Glm4Moe(deepseek_v3.DeepseekMoe):
    """GLM-4.5's builder."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        super().__init__(config, loader)
        if config.use_qk_norm:
            self.head_norms = "q_norm", "k_norm"


class Glm4MoeLite(deepseek_v3.DeepseekV3):
    """GLM-4.7-Flash's builder, which has latent attention."""

    def is_dense(self, index: int) -> bool:
        return bool(self.config.mlp_layer_types[index] != "sparse")


GGUF_NAMES = deepseek_v3.GGUF_NAMES
