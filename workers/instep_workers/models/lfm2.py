"""LFM2 and LFM2-MoE: gated short convolutions, with attention in a few layers."""

import math

from instep_kernels.handles import Act
from instep_kernels.mixer_ops import Routing
from instep_workers.checkpoint.gguf_names import (
    TensorNames,
    attention_names,
    depthwise,
    expert_names,
)
from instep_workers.layers.decoder import ForwardContext, Layer, ModelConfig, split
from instep_workers.layers.experts import ExpertNames, RoutedExperts
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.recurrent import load_convolution
from instep_workers.layers.transformer import GatedMlp, RmsNorm
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.llama_like import LlamaLike
from instep_workers.sharding.shard import moved, widened

_CHANNELS_TOGETHER = 32
_MATRICES = "w1", "w3", "w2"
_EXPERT_NAMES = ExpertNames(gate="w1", up="w3", down="w2")


class ShortConvolution:
    """LFM2's mixer: a causal convolution between two gates."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        hidden = config.hidden_size
        size = math.gcd(hidden, _CHANNELS_TOGETHER)
        own = widened(loader.shard.heads(hidden // size, f"runs of {size} channels"), size)
        self._width = len(own)
        thrice = [moved(own, index * hidden) for index in range(3)]
        self._input = loader.matrix("in_proj", 3 * hidden, hidden, rows=thrice)
        self._convolution = load_convolution(loader["conv"], hidden, [own], config.conv_L_cache)
        gather = loader.shard.gather(hidden // size, size)
        self._output = GatheredLinear(loader, "out_proj", hidden, hidden, gather)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops, width = ctx.ops, self._width
        before, after, values = split(ctx, ops.linear(x, self._input), width, width, width)
        mixed = ops.convolve(ops.multiply(before, values), self._convolution)
        return self._output(ops, ops.multiply(after, mixed))


class Lfm2(LlamaLike):
    """Dense LFM2's builder."""

    head_norms = ("q_layernorm", "k_layernorm")

    def branches(self, index: int, layer: WeightLoader) -> list[list[Layer]]:
        return [
            [self.norm(layer["operator_norm"]), self.mixer(index, layer)],
            [self.norm(layer["ffn_norm"]), self.feed_forward(index, layer)],
        ]

    def mixer(self, index: int, layer: WeightLoader) -> Layer:
        if self.config.layer_types[index] == "conv":
            return ShortConvolution(self.config, layer["conv"])
        return self.attention(index, layer["self_attn"], output_name="out_proj")

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        return self.mlp(layer["feed_forward"], _mlp_width(self.config))

    def mlp(self, loader: WeightLoader, inner: int) -> Layer:
        return GatedMlp(loader, self.hidden, inner, _MATRICES)

    def norm(self, loader: WeightLoader, size: int | None = None) -> Layer:
        return RmsNorm.load(loader, size or self.hidden, self.config.norm_eps)

    def last_norm(self) -> Layer:
        # Its name notwithstanding, this norm comes after the last layer.
        return self.norm(self.loader["model.embedding_norm"])


class Lfm2Moe(Lfm2):
    """The builder of an LFM2 with experts in all but its first layers."""

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        config, loader = self.config, layer["feed_forward"]
        if index < config.num_dense_layers:
            return self.mlp(loader, config.intermediate_size)
        count = config.num_experts
        routing = Routing(
            chosen=config.num_experts_per_tok,
            scoring="sigmoid",
            selection_bias=loader.vector("expert_bias", count) if config.use_expert_bias else None,
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        shape = count, self.hidden, config.moe_intermediate_size
        return RoutedExperts(loader, *shape, routing, "silu", names=_EXPERT_NAMES)


def _mlp_width(config: ModelConfig) -> int:
    width: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if config.block_ffn_dim_multiplier is not None:
            width = int(width * config.block_ffn_dim_multiplier)
            width += -width % config.block_multiple_of
    return width


GGUF_NAMES = TensorNames(
    outer={"token_embd": "embed_tokens", "token_embd_norm": "embedding_norm"},
    inner={
        **attention_names("self_attn", "out_proj"),
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
        **expert_names("feed_forward", _MATRICES),
        "exp_probs_b.bias": "feed_forward.expert_bias",
        "shortconv.conv.weight": ("conv.conv.weight", depthwise),
        "shortconv.conv.bias": "conv.conv.bias",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
    },
)
