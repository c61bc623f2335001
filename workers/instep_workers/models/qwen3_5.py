"""Qwen3.5's text model: the gated delta rule in most layers, and gated attention in the rest."""

import math

from instep_kernels.cache_layers import Share
from instep_kernels.handles import Act
from instep_kernels.mixer_ops import GatedDelta
from instep_kernels.scan_layout import ScanShape
from instep_workers.checkpoint.gguf_names import (
    HEAD_NORM_NAMES,
    TensorNames,
    attention_names,
    depthwise,
    log_of_negated,
    minus_one,
    mlp_names,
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
from instep_workers.layers.recurrent import load_convolution, load_decay
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import Block, GatedMlp, RmsNorm
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import moved, widened


def load_norm(config: ModelConfig, loader: WeightLoader, size: int) -> Layer:
    """The checkpoint holds each weight less one."""
    return RmsNorm(loader.as_vector(loader.tensor("weight", size).float() + 1), config.rms_norm_eps)


class GatedAttention:
    """Attention whose output is gated by a sigmoid, from half of the query projection."""

    def __init__(self, config: ModelConfig, loader: WeightLoader, rotary: Rotary) -> None:
        hidden, size = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        own, own_kv = loader.shard.attention(heads, kv_heads)
        keys = [widened(own_kv, size)]
        self._projections = (
            loader.matrix("q_proj", 2 * heads * size, hidden, rows=[widened(own, 2 * size)]),
            loader.matrix("k_proj", kv_heads * size, hidden, rows=keys),
            loader.matrix("v_proj", kv_heads * size, hidden, rows=keys),
        )
        self._query_norm = load_norm(config, loader["q_norm"], size)
        self._key_norm = load_norm(config, loader["k_norm"], size)
        self._rotary = rotary
        self._cache = loader.kv_layer(kv_heads, own_kv, size)
        gather = loader.shard.gather_attention(heads, kv_heads, size)
        self._output = GatheredLinear(loader, "o_proj", hidden, heads * size, gather)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops, size = ctx.ops, self._cache.head_size
        paired, keys, values = ops.project(x, *self._projections)
        queries, gates = ops.deinterleave(paired, size)
        queries = self._rotary(ctx, self._query_norm(ctx, queries))
        self._store(ctx, keys, values)
        attended = ops.attend(queries, self._cache, 1 / math.sqrt(size))
        return self._output(ops, ops.gate(gates, attended, "sigmoid"))

    def store_kv(self, ctx: ForwardContext, x: Act) -> None:
        """Stores the keys and values, and does not attend."""
        self._store(ctx, *ctx.ops.project(x, *self._projections[1:]))

    def _store(self, ctx: ForwardContext, keys: Act, values: Act) -> None:
        ctx.ops.store_kv(self._rotary(ctx, self._key_norm(ctx, keys)), values, self._cache)


class GatedDeltaMixer:
    """A Gated DeltaNet layer, sharded by key heads."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        hidden, heads = config.hidden_size, config.linear_num_value_heads
        key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
        keys, values = key_heads * key_size, heads * config.linear_value_head_dim
        if heads % key_heads:
            raise ValueError(f"{heads} value heads cannot share {key_heads} key heads evenly")
        # GGUF files order value heads in this way, and quantised columns cannot be moved back.
        tiled = getattr(config, "value_heads_tiled", False)
        own = loader.shard.heads(key_heads, "key heads of the delta rule")
        own_heads = [widened(own, heads // key_heads)]
        if tiled:
            own_heads = [moved(own, first) for first in range(0, heads, key_heads)]
        own_keys = widened(own, key_size)
        own_values = [widened(part, config.linear_value_head_dim) for part in own_heads]
        channels = [
            own_keys,
            moved(own_keys, keys),
            *(moved(part, 2 * keys) for part in own_values),
        ]
        self._widths = len(own_keys), len(own_keys), sum(map(len, own_values))
        self._projections = (
            loader.matrix("in_proj_qkv", 2 * keys + values, hidden, rows=channels),
            loader.matrix("in_proj_z", values, hidden, rows=own_values),
            loader.matrix("in_proj_a", heads, hidden, rows=own_heads),
            loader.matrix("in_proj_b", heads, hidden, rows=own_heads),
        )
        taps = config.linear_conv_kernel_dim
        self._convolution = load_convolution(
            loader["conv1d"], 2 * keys + values, channels, taps, config.hidden_act
        )
        shape = ScanShape(
            heads=sum(map(len, own_heads)),
            size=config.linear_value_head_dim,
            key_heads=len(own),
            depth=key_size,
        )
        self._recurrence = GatedDelta(
            decay=load_decay(loader, heads, own_heads),
            key_heads=len(own),
            tiled=tiled,
            state=loader.state_layer(
                shape.state_layer(Share(heads, own_heads), Share(key_heads, [own]))
            ),
        )
        # Unlike the model's other norms, this one is saved as it is used.
        self._norm = RmsNorm.load(loader["norm"], config.linear_value_head_dim, config.rms_norm_eps)
        runs = len(own_values)
        gather = loader.shard.gather(key_heads, values // key_heads // runs, runs)
        self._output = GatheredLinear(loader, "out_proj", hidden, values, gather)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        mixed, gate, dt, beta = ops.project(x, *self._projections)
        queries, keys, values = split(ctx, ops.convolve(mixed, self._convolution), *self._widths)
        read = ops.gated_delta(queries, keys, values, dt, beta, self._recurrence)
        return self._output(ops, ops.gate(gate, self._norm(ctx, read), "silu"))


def load_layer(config: ModelConfig, loader: WeightLoader, kind: str, rotary: Rotary) -> Layer:
    """One whole layer, of the kind `linear_attention` or `full_attention`."""
    hidden = config.hidden_size
    mixer = (
        GatedDeltaMixer(config, loader["linear_attn"])
        if kind == "linear_attention"
        else GatedAttention(config, loader["self_attn"], rotary)
    )
    mlp = GatedMlp(loader["mlp"], hidden, config.intermediate_size)
    return Block(
        [
            [load_norm(config, loader["input_layernorm"], hidden), mixer],
            [load_norm(config, loader["post_attention_layernorm"], hidden), mlp],
        ]
    )


def build(config: ModelConfig, loader: WeightLoader) -> Decoder:
    text = config.get_text_config()
    # A multimodal checkpoint may say so at either level.
    text.tie_word_embeddings |= config.tie_word_embeddings
    root = "model.language_model" if "model.language_model.norm.weight" in loader else "model"
    # A text token has the same position on all three rotary axes, so they act as one.
    rotary = Rotary(loader, rope_of(text), text.head_dim)
    stack = zip(
        loader.stack(f"{root}.layers", len(text.layer_types)), text.layer_types, strict=True
    )
    layers = [load_layer(text, layer, kind, rotary) for layer, kind in stack]
    last_norm = load_norm(text, loader[f"{root}.norm"], text.hidden_size)
    return standard_decoder(text, loader, f"{root}.embed_tokens", layers, last_norm)


GGUF_NAMES = TensorNames(
    outer={"token_embd": "embed_tokens", "output_norm": ("norm", minus_one)},
    inner={
        **attention_names("self_attn"),
        **mlp_names("mlp"),
        **{name: (target, minus_one) for name, target in HEAD_NORM_NAMES.items()},
        "attn_norm": ("input_layernorm", minus_one),
        "post_attention_norm": ("post_attention_layernorm", minus_one),
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d.weight": ("linear_attn.conv1d.weight", depthwise),
        "ssm_a": ("linear_attn.A_log", log_of_negated),
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    predictor={
        "nextn.eh_proj": "fc",
        "nextn.enorm": ("pre_fc_norm_embedding", minus_one),
        "nextn.hnorm": ("pre_fc_norm_hidden", minus_one),
        "nextn.shared_head_norm": ("norm", minus_one),
    },
)
