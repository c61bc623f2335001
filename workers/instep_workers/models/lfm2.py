"""LFM2: gated short convolutions, with attention in a few layers."""

import math

from instep_kernels.handles import Act
from instep_workers.layers.decoder import Decoder, Layer, ModelConfig, Pass, split, standard_decoder
from instep_workers.layers.parallel_linear import RowParallelLinear
from instep_workers.layers.recurrent import load_convolution
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import Attention, Block, GatedMlp, RmsNorm, head_size_of
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.parallel.share import moved, widened

_CHANNELS_TOGETHER = 32


class ShortConvolution:
    def __init__(self, config: ModelConfig, parts: WeightLoader) -> None:
        hidden = config.hidden_size
        size = math.gcd(hidden, _CHANNELS_TOGETHER)
        own = widened(parts.share.heads(hidden // size, f"runs of {size} channels"), size)
        self._width = len(own)
        thrice = [moved(own, index * hidden) for index in range(3)]
        self._input = parts.matrix("in_proj", 3 * hidden, hidden, rows=thrice)
        self._convolution = load_convolution(parts["conv"], hidden, [own], config.conv_L_cache)
        self._output = RowParallelLinear(parts, "out_proj", hidden, hidden, [own])

    def __call__(self, run: Pass, x: Act) -> Act:
        ops, width = run.ops, self._width
        before, after, values = split(run, ops.linear(x, self._input), width, width, width)
        mixed = ops.convolve(ops.multiply(before, values), self._convolution)
        return self._output(ops, ops.multiply(after, mixed))


def build(config: ModelConfig, parts: WeightLoader) -> Decoder:
    hidden, head_size = config.hidden_size, head_size_of(config)
    rotary = Rotary(parts, rope_of(config), head_size)

    def norm(source: WeightLoader, size: int = hidden) -> Layer:
        return RmsNorm.load(source, size, config.norm_eps)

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
        map(block, parts.stack("model.layers", len(config.layer_types)), config.layer_types)
    )
    # Its name notwithstanding, this norm comes after the last layer.
    last_norm = norm(parts["model.embedding_norm"])
    return standard_decoder(config, parts, "model.embed_tokens", layers, last_norm)


def _mlp_width(config: ModelConfig) -> int:
    width: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if config.block_ffn_dim_multiplier is not None:
            width = int(width * config.block_ffn_dim_multiplier)
            width += -width % config.block_multiple_of
    return width
