"""Phi-3 and Phi-4: a Llama whose projections are fused."""

from instep_workers.checkpoint.gguf_names import LAYER_NAMES, TensorNames
from instep_workers.layers.decoder import Layer
from instep_workers.layers.transformer import GatedMlp
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.llama_like import Windowed


class Phi3(Windowed):
    """Phi-3's builder."""

    def mixer(self, index: int, layer: WeightLoader) -> Layer:
        heads = layer["self_attn"]
        # A GGUF file's fused tensor is listed as three.
        fused = "qkv_proj" if "qkv_proj.weight" in heads else None
        return self.attention(index, heads, fused_name=fused)

    def mlp(self, loader: WeightLoader, inner: int) -> Layer:
        names = "gate_up_proj", "gate_up_proj", "down_proj"
        return GatedMlp(loader, self.hidden, inner, names, self.activation)


GGUF_NAMES = TensorNames(inner={**LAYER_NAMES, "ffn_up": "mlp.gate_up_proj"})
