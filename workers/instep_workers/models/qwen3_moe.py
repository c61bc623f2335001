"""Qwen3 with experts in place of its MLPs."""

from instep_kernels.handles import Act
from instep_kernels.mixer_ops import Routing
from instep_workers.layers.decoder import (
    Decoder,
    ForwardContext,
    Layer,
    ModelConfig,
    standard_decoder,
)
from instep_workers.layers.experts import Experts
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import (
    Attention,
    Block,
    GatedMlp,
    RmsNorm,
    activation_named,
    head_size_of,
)
from instep_workers.layers.weight_loader import WeightLoader


class Qwen3Moe:
    """A softmax router and its experts."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        count, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self._router = loader.matrix("gate", count, hidden, keep_precision=True)
        self._routing = Routing(
            chosen=config.num_experts_per_tok, renormalize=config.norm_topk_prob
        )
        activation = activation_named(config.hidden_act)
        self._experts = Experts(loader["experts"], count, hidden, inner, activation)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        routes = ctx.ops.route(ctx.ops.linear(x, self._router), self._routing)
        return self._experts(ctx.ops, x, routes)


def build(config: ModelConfig, loader: WeightLoader) -> Decoder:
    activation = activation_named(config.hidden_act)
    hidden, head_size = config.hidden_size, head_size_of(config)
    rotary = Rotary(loader, rope_of(config), head_size)

    def norm(weights: WeightLoader, size: int = hidden) -> Layer:
        return RmsNorm.load(weights, size, config.rms_norm_eps)

    def block(index: int, layer: WeightLoader) -> Layer:
        heads = layer["self_attn"]
        attention = Attention(
            config,
            heads,
            on_queries=[norm(heads["q_norm"], head_size), rotary],
            on_keys=[norm(heads["k_norm"], head_size), rotary],
            window=config.sliding_window,
        )
        mlp = (
            Qwen3Moe(config, layer["mlp"])
            if _has_experts(config, index)
            else GatedMlp(layer["mlp"], hidden, config.intermediate_size, activation=activation)
        )
        return Block(
            [
                [norm(layer["input_layernorm"]), attention],
                [norm(layer["post_attention_layernorm"]), mlp],
            ]
        )

    stack = loader.stack("model.layers", config.num_hidden_layers)
    layers = [block(index, layer) for index, layer in enumerate(stack)]
    return standard_decoder(
        config, loader, "model.embed_tokens", layers, norm(loader["model.norm"])
    )


def _has_experts(config: ModelConfig, index: int) -> bool:
    sparse: bool = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    return sparse and index not in config.mlp_only_layers
