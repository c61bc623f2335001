"""Qwen3.5 and Qwen3-Next: the gated delta rule in most layers, and gated attention in the rest."""

import math

import torch

from instep_kernels.handles import Act
from instep_kernels.mixer_ops import Routing
from instep_workers.checkpoint.gguf_names import (
    HEAD_NORM_NAMES,
    TensorNames,
    attention_names,
    depthwise,
    expert_names,
    log_of_negated,
    minus_one,
    mlp_names,
)
from instep_workers.checkpoint.quantized import Weight, as_floats
from instep_workers.layers.decoder import (
    Decoder,
    ForwardContext,
    Layer,
    ModelConfig,
    standard_decoder,
)
from instep_workers.layers.experts import RoutedExperts
from instep_workers.layers.gated_delta import GatedDeltaMixer
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.predictor import Predictor
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import Block, GatedMlp, RmsNorm
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.qwen3_moe import has_experts
from instep_workers.models.qwen3_vision import projector_names, with_images
from instep_workers.sharding.shard import widened

_USUAL_SECTIONS = [11, 11, 10]


def load_norm(config: ModelConfig, loader: WeightLoader, size: int) -> Layer:
    return RmsNorm.load_centred(loader, size, config.rms_norm_eps)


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


class SharedExpert:
    """The MLP that every token takes beside its experts, scaled by a sigmoid of the token's own."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        hidden, inner = config.hidden_size, config.shared_expert_intermediate_size
        self._mlp = GatedMlp(loader["shared_expert"], hidden, inner)
        self._gate = loader.matrix("shared_expert_gate", 1, hidden, keep_precision=True)
        # Pointwise ops do not broadcast, so a column of ones repeats the gate.
        self._repeat = loader.float_matrix(torch.ones(hidden, 1))

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        gate = ctx.ops.linear(ctx.ops.linear(x, self._gate), self._repeat)
        return ctx.ops.gate(gate, self._mlp(ctx, x), "sigmoid")


def load_mlp(config: ModelConfig, loader: WeightLoader, index: int) -> Layer:
    """The MLP or the experts of the layer `index`. An MTP layer follows the model's last."""
    sparse, renormalize = config.model_type == "qwen3_5_moe_text", True
    if config.model_type == "qwen3_next":
        sparse, renormalize = has_experts(config, index), config.norm_topk_prob
    if not sparse:
        return GatedMlp(loader, config.hidden_size, config.intermediate_size)
    routing = Routing(chosen=config.num_experts_per_tok, renormalize=renormalize)
    shape = config.num_experts, config.hidden_size, config.moe_intermediate_size
    return RoutedExperts(loader, *shape, routing, "silu", shared=SharedExpert(config, loader))


def load_rotary(config: ModelConfig, loader: WeightLoader) -> Rotary:
    """Without images, a token has one position on all of M-RoPE's axes, so they act as one."""
    return Rotary(loader, {"mrope_section": _USUAL_SECTIONS} | rope_of(config), config.head_dim)


def load_layer(config: ModelConfig, loader: WeightLoader, index: int, rotary: Rotary) -> Layer:
    hidden = config.hidden_size
    mixer = (
        GatedDeltaMixer(config, loader["linear_attn"])
        if config.layer_types[index] == "linear_attention"
        else GatedAttention(config, loader["self_attn"], rotary)
    )
    mlp = load_mlp(config, loader["mlp"], index)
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
    rotary, stack = load_rotary(text, loader), loader.stack(f"{root}.layers", len(text.layer_types))
    layers = [load_layer(text, layer, index, rotary) for index, layer in enumerate(stack)]
    last_norm = load_norm(text, loader[f"{root}.norm"], text.hidden_size)
    decoder = standard_decoder(text, loader, f"{root}.embed_tokens", layers, last_norm)
    return with_images(config, loader, decoder)


def predictor(config: ModelConfig, loader: WeightLoader) -> Predictor:
    hidden, layer = config.hidden_size, loader["layers.0"]
    return Predictor(
        token_norm=load_norm(config, loader["pre_fc_norm_embedding"], hidden),
        feature_norm=load_norm(config, loader["pre_fc_norm_hidden"], hidden),
        blend=loader.matrix("fc", hidden, 2 * hidden),
        input_norm=load_norm(config, layer["input_layernorm"], hidden),
        attention=GatedAttention(config, layer["self_attn"], load_rotary(config, loader)),
        mlp_norm=load_norm(config, layer["post_attention_layernorm"], hidden),
        mlp=load_mlp(config, layer["mlp"], config.num_hidden_layers),
        last_norm=load_norm(config, loader["norm"], hidden),
    )


def _one_row(weight: Weight) -> Weight:
    return as_floats(weight).reshape(1, -1)


GGUF_NAMES = TensorNames(
    outer={"token_embd": "embed_tokens", "output_norm": ("norm", minus_one)},
    inner={
        **attention_names("self_attn"),
        **mlp_names("mlp"),
        **expert_names("mlp", ("gate_proj", "up_proj", "down_proj")),
        **mlp_names("mlp.shared_expert", "_shexp"),
        "ffn_gate_inp_shexp": ("mlp.shared_expert_gate", _one_row),
        **{name: (target, minus_one) for name, target in HEAD_NORM_NAMES.items()},
        "attn_norm": ("input_layernorm", minus_one),
        "post_attention_norm": ("post_attention_layernorm", minus_one),
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d.weight": ("linear_attn.conv1d.weight", depthwise),
        "ssm_a": ("linear_attn.A_log", log_of_negated),
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    projector=projector_names,
    predictor={
        "nextn.eh_proj": "fc",
        "nextn.enorm": ("pre_fc_norm_embedding", minus_one),
        "nextn.hnorm": ("pre_fc_norm_hidden", minus_one),
        "nextn.shared_head_norm": ("norm", minus_one),
    },
)
