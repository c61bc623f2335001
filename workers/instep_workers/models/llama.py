"""Llama, and the families that differ from it only in biases, windows and norms on heads."""

from collections.abc import Sequence

from instep_workers.layers.decoder import Decoder, Layer, ModelConfig, standard_decoder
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


def build(config: ModelConfig, loader: WeightLoader, prefix: str = "model") -> Decoder:
    return _build(config, loader, [None] * config.num_hidden_layers, prefix)


def build_mistral(config: ModelConfig, loader: WeightLoader) -> Decoder:
    # transformers takes such a model for a Ministral, whose layers slide as Qwen's do.
    if getattr(config, "layer_types", None):
        return build_qwen(config, loader)
    return _build(config, loader, [config.sliding_window] * config.num_hidden_layers)


def build_qwen(config: ModelConfig, loader: WeightLoader) -> Decoder:
    windows = [
        config.sliding_window if kind == "sliding_attention" else None
        for kind in config.layer_types
    ]
    return _build(config, loader, windows)


def _build(
    config: ModelConfig, loader: WeightLoader, windows: Sequence[int | None], prefix: str = "model"
) -> Decoder:
    activation = activation_named(config.hidden_act)
    hidden, head_size = config.hidden_size, head_size_of(config)
    rotary = Rotary(loader, rope_of(config), head_size)

    def norm(weights: WeightLoader, size: int = hidden) -> Layer:
        return RmsNorm.load(weights, size, config.rms_norm_eps)

    def on_heads(norm_loader: WeightLoader) -> list[Layer]:
        return [norm(norm_loader, head_size), rotary] if config.model_type == "qwen3" else [rotary]

    def block(layer: WeightLoader, window: int | None) -> Layer:
        heads = layer["self_attn"]
        attention = Attention(
            config,
            heads,
            on_queries=on_heads(heads["q_norm"]),
            on_keys=on_heads(heads["k_norm"]),
            window=window,
        )
        mlp = GatedMlp(layer["mlp"], hidden, config.intermediate_size, activation=activation)
        return Block(
            [
                [norm(layer["input_layernorm"]), attention],
                [norm(layer["post_attention_layernorm"]), mlp],
            ]
        )

    layers = list(map(block, loader.stack(f"{prefix}.layers", len(windows)), windows))
    return standard_decoder(
        config, loader, f"{prefix}.embed_tokens", layers, norm(loader[f"{prefix}.norm"])
    )
