"""DeepSeek-V3 and Kimi K2: latent attention, and routed experts beside shared ones."""

from functools import cached_property

from instep_kernels.mixer_ops import Routing
from instep_workers.checkpoint.gguf_names import LAYER_NAMES, TensorNames, expert_names, mlp_names
from instep_workers.layers.decoder import Layer, ModelConfig
from instep_workers.layers.experts import RoutedExperts
from instep_workers.layers.latent_attention import LatentAttention
from instep_workers.layers.predictor import CachingAttention, Predictor
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.llama_like import LlamaLike


class DeepseekMoe(LlamaLike):
    """A builder with DeepSeek's experts and MTP layer, and with ordinary attention."""

    @classmethod
    def predictor(cls, config: ModelConfig, loader: WeightLoader) -> Predictor:
        builder, layer, hidden = cls(config, loader), loader["layers.0"], config.hidden_size
        return Predictor(
            token_norm=builder.norm(layer["enorm"]),
            feature_norm=builder.norm(layer["hnorm"]),
            blend=layer.matrix("eh_proj", hidden, 2 * hidden),
            input_norm=builder.norm(layer["input_layernorm"]),
            attention=builder.mixer(config.num_hidden_layers, layer),
            mlp_norm=builder.norm(layer["post_attention_layernorm"]),
            mlp=builder.experts(layer["mlp"]),
            last_norm=builder.norm(layer["shared_head.norm"]),
        )

    def mixer(self, index: int, layer: WeightLoader) -> CachingAttention:
        return self.attention(index, layer["self_attn"])

    def is_dense(self, index: int) -> bool:
        return bool(index < self.config.first_k_dense_replace)

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        if self.is_dense(index):
            return super().feed_forward(index, layer)
        return self.experts(layer["mlp"])

    def experts(self, loader: WeightLoader) -> Layer:
        config = self.config
        count, inner = config.n_routed_experts, config.moe_intermediate_size
        routing = Routing(
            chosen=config.num_experts_per_tok,
            scoring="sigmoid",
            selection_bias=loader.vector("gate.e_score_correction_bias", count),
            groups=config.n_group or 1,
            chosen_groups=config.topk_group or 1,
            renormalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
        )
        shared_inner = inner * config.n_shared_experts
        shared = self.mlp(loader["shared_experts"], shared_inner) if shared_inner else None
        shape = count, self.hidden, inner
        return RoutedExperts(loader, *shape, routing, self.activation, shared=shared)


class DeepseekV3(DeepseekMoe):
    """DeepSeek-V3's builder."""

    def mixer(self, index: int, layer: WeightLoader) -> CachingAttention:
        return LatentAttention(self.config, layer["self_attn"], self.rotary)

    @cached_property
    def rotary(self) -> Rotary:
        return Rotary(self.loader, rope_of(self.config), self.config.qk_rope_head_dim)


# For GLM's files too.
GGUF_NAMES = TensorNames(
    inner={
        **LAYER_NAMES,
        **expert_names("mlp", ("gate_proj", "up_proj", "down_proj")),
        **mlp_names("mlp.shared_experts", "_shexp"),
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        "post_attention_norm": "post_attention_layernorm",
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": "self_attn.k_b_proj.{}",
        "attn_v_b": "self_attn.v_b_proj.{}",
    },
    predictor={
        **{f"nextn.{name}": f"layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
        "nextn.embed_tokens": "layers.0.embed_tokens",
        "nextn.shared_head_head": "layers.0.shared_head.head",
        "nextn.shared_head_norm": "layers.0.shared_head.norm",
    },
)
