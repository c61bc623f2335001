"""LFM2: gated short convolutions, with attention in a few layers."""

import math

from instep_kernels.handles import Act
from instep_workers.checkpoint.gguf_names import (
    TensorNames,
    attention_names,
    depthwise,
)
from instep_workers.layers.decoder import (
    Decoder,
    ForwardContext,
    Layer,
    ModelConfig,
    split,
    standard_decoder,
)
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.recurrent import load_convolution
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import Attention, Block, GatedMlp, RmsNorm, head_size_of
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import moved, widened

_CHANNELS_TOGETHER = 32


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


def build(config: ModelConfig, loader: WeightLoader) -> Decoder:
    hidden, head_size = config.hidden_size, head_size_of(config)
    rotary = Rotary(loader, rope_of(config), head_size)

    def norm(weights: WeightLoader, size: int = hidden) -> Layer:
        return RmsNorm.load(weights, size, config.norm_eps)

    def attention(heads: WeightLoader) -> Layer:
        return Attention(
            config,
            heads,
            on_queries=[norm(heads["q_layernorm"], head_size), rotary],
            on_keys=[norm(heads["k_layernorm"], head_size), rotary],
            output_name="out_proj",
        )

    def block(layer: WeightLoader, kind: str) -> Layer:
        mixer = (
            ShortConvolution(config, layer["conv"])
            if kind == "conv"
            else attention(layer["self_attn"])
        )
        mlp = GatedMlp(layer["feed_forward"], hidden, _mlp_width(config), ("w1", "w3", "w2"))
        return Block([[norm(layer["operator_norm"]), mixer], [norm(layer["ffn_norm"]), mlp]])

    layers = list(
        map(block, loader.stack("model.layers", len(config.layer_types)), config.layer_types)
    )
    # Its name notwithstanding, this norm comes after the last layer.
    last_norm = norm(loader["model.embedding_norm"])
    return standard_decoder(config, loader, "model.embed_tokens", layers, last_norm)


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
        "shortconv.conv.weight": ("conv.conv.weight", depthwise),
        "shortconv.conv.bias": "conv.conv.bias",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
    },
)
