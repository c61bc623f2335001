"""Gemma 4's text model, alone or with its image encoder. Audio is left out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from instep_core.errors import ConfigError
from instep_kernels.cache_layers import KvLayer
from instep_kernels.handles import Act
from instep_kernels.mixer_ops import Routing
from instep_workers.layers.decoder import (
    Decoder,
    ForwardContext,
    Layer,
    ModelConfig,
    Vision,
    load_embeddings,
)
from instep_workers.layers.experts import Experts
from instep_workers.layers.parallel_linear import ColumnParallelEmbedding
from instep_workers.layers.rope_settings import context_of, rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import (
    Block,
    GatedMlp,
    RmsNorm,
    activation_named,
    apply_all,
    soft_capped,
)
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.gemma4_attention import Gemma4Attention
from instep_workers.models.gemma4_gguf import GGUF_NAMES as GGUF_NAMES
from instep_workers.models.gemma4_vision import Gemma4ImageEncoder

_LAYER_INPUTS = object()


@dataclass(frozen=True, kw_only=True)
class Gemma4(Decoder):
    """A Gemma 4 decoder, with the KV layers that its assistant drafter reads."""

    last_kv: Mapping[str, KvLayer]
    """For each layer type, the cache of the last layer that has its own."""
    kv_heads: Mapping[str, int]
    """For each layer type, over all ranks."""


def build(config: ModelConfig, loader: WeightLoader) -> Gemma4:
    text, prefix = config.get_text_config(), "model"
    if text is not config:
        text.tie_word_embeddings, prefix = config.tie_word_embeddings, "model.language_model"
    if text.use_bidirectional_attention == "all":
        raise ConfigError(
            "use_bidirectional_attention is 'all', and such a model cannot generate text; "
            "expected 'vision' or null."
        )
    model = loader[prefix]
    table, output = load_embeddings(text, loader, f"{prefix}.embed_tokens")
    per_layer = text.hidden_size_per_layer_input
    layer_inputs = _layer_inputs(text, model.only_if(loader.shard.first)) if per_layer else None
    layers, last_kv = _layers(text, model)
    norm, cap = _norm(text, model["norm"]), text.final_logit_softcapping
    vision = _vision(config, loader["model"].only_if(loader.shard.leads))
    for audio in ("model.audio_tower", "model.embed_audio"):
        loader[audio].ignore()

    def embed_tokens(ctx: ForwardContext) -> Act:
        return ctx.ops.scale(table.look_up(ctx.ops), math.sqrt(text.hidden_size))

    def embed(ctx: ForwardContext) -> Act:
        x = ctx.ops.place_images(embed_tokens(ctx)) if vision else embed_tokens(ctx)
        if layer_inputs:
            ctx.shared[_LAYER_INPUTS] = layer_inputs(ctx, x)
        return x

    def head(ctx: ForwardContext, x: Act) -> Act:
        return soft_capped(ctx, output.logits(ctx.ops, x), cap)

    return Gemma4(
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        max_context=context_of(text),
        embed=embed,
        layers=layers,
        norm=norm,
        head=head,
        vision=vision,
        embed_tokens=embed_tokens,
        last_kv=last_kv,
        kv_heads={kind: text.per_layer_config[kind].num_key_value_heads for kind in last_kv},
        shard=loader.shard,
        stage=loader.stage,
        carried={_LAYER_INPUTS: text.num_hidden_layers * per_layer} if per_layer else {},
    )


def _vision(config: ModelConfig, loader: WeightLoader) -> Vision | None:
    has_weights = "embed_vision.embedding_projection.weight" in loader
    if not has_weights or getattr(config, "vision_config", None) is None:
        return None
    encoder = Gemma4ImageEncoder(config, loader)
    return Vision(
        encode=encoder,
        example=encoder.example(),
        # Per-layer embeddings see padding where an image is.
        token_id=config.text_config.pad_token_id or 0,
        bidirectional=config.text_config.use_bidirectional_attention == "vision",
    )


def _norm(config: ModelConfig, loader: WeightLoader) -> Layer:
    return RmsNorm.load(loader, config.hidden_size, config.rms_norm_eps)


def _layers(config: ModelConfig, loader: WeightLoader) -> tuple[list[Layer], dict[str, KvLayer]]:
    rotaries = {
        kind: Rotary(loader, rope_of(config, kind), config.per_layer_config[kind].head_dim)
        for kind in dict.fromkeys(config.layer_types)
    }
    layers: list[Layer] = []
    last_kv: dict[str, KvLayer] = {}
    kinds = config.layer_types
    stack = loader.stack("layers", len(kinds), _kept_together(config, loader))
    for index, (layer, kind) in enumerate(zip(stack, kinds, strict=True)):
        borrows = index >= config.num_hidden_layers - config.num_kv_shared_layers
        attention = Gemma4Attention(
            config, layer["self_attn"], index, rotaries[kind], last_kv[kind] if borrows else None
        )
        last_kv[kind] = attention.cache
        inner = config.intermediate_size * (2 if borrows and config.use_double_wide_mlp else 1)
        layers.append(load_block(config, layer, index, attention, inner))
    return layers, last_kv


def _kept_together(config: ModelConfig, loader: WeightLoader) -> int:
    """How many of the last layers lend or borrow a cache. The assistant borrows too."""
    kinds, borrowers = config.layer_types, config.num_kv_shared_layers
    if not borrowers and loader.shard.drafter != "assistant":
        return 1
    lenders = {kind: index for index, kind in enumerate(kinds[: len(kinds) - borrowers])}
    return len(kinds) - min(lenders.values())


def load_block(
    config: ModelConfig, loader: WeightLoader, index: int, attention: Layer, inner: int
) -> Layer:
    def norm(name: str) -> Layer:
        return _norm(config, loader[name])

    activation = activation_named(config.hidden_activation)
    mlp = GatedMlp(loader["mlp"], config.hidden_size, inner, activation=activation)
    feed_forward: list[Layer] = [norm("pre_feedforward_layernorm"), mlp]
    if config.enable_moe_block:
        feed_forward = [_with_experts(config, loader, feed_forward)]
    branches: list[list[Layer]] = [
        [norm("input_layernorm"), attention, norm("post_attention_layernorm")],
        [*feed_forward, norm("post_feedforward_layernorm")],
    ]
    if config.hidden_size_per_layer_input:
        branches.append([_read_input(config, loader, index), norm("post_per_layer_input_norm")])
    block, factor = Block(branches), float(loader.tensor("layer_scalar", 1))
    return lambda ctx, x: ctx.ops.scale(block(ctx, x), factor)


def _with_experts(config: ModelConfig, loader: WeightLoader, dense: list[Layer]) -> Layer:
    """The dense MLP, the router and the experts each read the stream through their own norm."""
    hidden, count = config.hidden_size, config.num_experts
    router_norm = RmsNorm(loader.vector("router.scale", hidden), config.rms_norm_eps)
    router = loader.matrix("router.proj", count, hidden, keep_precision=True)
    routing = Routing(
        chosen=config.top_k_experts,
        renormalize=True,
        expert_scales=loader.vector("router.per_expert_scale", count),
    )
    activation = activation_named(config.hidden_activation)
    experts = Experts(loader["experts"], count, hidden, config.moe_intermediate_size, activation)
    dense = [*dense, _norm(config, loader["post_feedforward_layernorm_1"])]
    before = _norm(config, loader["pre_feedforward_layernorm_2"])
    after = _norm(config, loader["post_feedforward_layernorm_2"])

    def both(ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        logits = ops.linear(ops.scale(router_norm(ctx, x), 1 / math.sqrt(hidden)), router)
        sparse = experts(ops, before(ctx, x), ops.route(logits, routing))
        return ops.add(apply_all(ctx, dense, x), after(ctx, sparse))

    return both


def _layer_inputs(config: ModelConfig, loader: WeightLoader) -> Layer:
    """From the embeddings to a few columns for each layer: half looked up and half projected."""
    hidden, size = config.hidden_size, config.hidden_size_per_layer_input
    width = config.num_hidden_layers * size
    table = ColumnParallelEmbedding(
        loader, "embed_tokens_per_layer", config.vocab_size_per_layer_input, width
    )
    projection = loader.matrix("per_layer_model_projection", width, hidden)
    norm = RmsNorm.load(loader["per_layer_projection_norm"], size, config.rms_norm_eps)

    def inputs(ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        projected = norm(ctx, ops.scale(ops.linear(x, projection), 1 / math.sqrt(hidden)))
        looked_up = ops.scale(table.look_up(ops), math.sqrt(size))
        return ops.scale(ops.add(projected, looked_up), math.sqrt(0.5))

    return inputs


def _read_input(config: ModelConfig, loader: WeightLoader, index: int) -> Layer:
    hidden, size = config.hidden_size, config.hidden_size_per_layer_input
    gate = loader.matrix("per_layer_input_gate", size, hidden)
    output = loader.matrix("per_layer_projection", hidden, size)
    activation = activation_named(config.hidden_activation)

    def read(ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        own = ops.columns(ctx.shared[_LAYER_INPUTS], index * size, size)
        return ops.linear(ops.gate(ops.linear(x, gate), own, activation), output)

    return read
