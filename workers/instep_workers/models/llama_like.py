"""The builder that families of Llama's shape share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from instep_kernels.handles import Activation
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


class LlamaLike:
    """A builder of Llama's decoder. A family subclasses it, and overrides what differs.

    A method that takes `index` and `layer` is given a layer's number and that layer's loader.
    """

    head_norms: tuple[str, str] | None = None
    """The names of the norms on each head of the queries and of the keys."""

    def __init__(self, config: ModelConfig, loader: WeightLoader, root: str = "model") -> None:
        self.config, self.loader, self.root = config, loader, root
        self.hidden: int = config.hidden_size
        self.head_size = head_size_of(config)

    @classmethod
    def build(cls, config: ModelConfig, loader: WeightLoader) -> Decoder:
        return cls(config, loader).decoder()

    def decoder(self) -> Decoder:
        stack = self.loader.stack(f"{self.root}.layers", self.config.num_hidden_layers)
        layers = [self.block(index, layer) for index, layer in enumerate(stack)]
        table = f"{self.root}.embed_tokens"
        return standard_decoder(self.config, self.loader, table, layers, self.last_norm())

    def block(self, index: int, layer: WeightLoader) -> Layer:
        return Block(self.branches(index, layer))

    def branches(self, index: int, layer: WeightLoader) -> list[list[Layer]]:
        return [
            [self.norm(layer["input_layernorm"]), self.mixer(index, layer)],
            [self.norm(layer["post_attention_layernorm"]), self.feed_forward(index, layer)],
        ]

    def mixer(self, index: int, layer: WeightLoader) -> Layer:
        return self.attention(index, layer["self_attn"])

    def attention(self, index: int, heads: WeightLoader, **options: Any) -> Attention:
        """`options` are further arguments of `Attention`."""
        norms = [[self.norm(heads[name], self.head_size)] for name in self.head_norms or ()]
        on_queries, on_keys = ([*norm, *self.positions(index)] for norm in norms or ([], []))
        return Attention(
            self.config,
            heads,
            on_queries=on_queries,
            on_keys=on_keys,
            window=self.window(index),
            **options,
        )

    def positions(self, index: int) -> Sequence[Layer]:
        """What gives a layer's queries and keys their positions."""
        return [self.rotary]

    @cached_property
    def rotary(self) -> Layer:
        return Rotary(self.loader, rope_of(self.config), self.head_size)

    def window(self, index: int) -> int | None:
        return None

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        return self.mlp(layer["mlp"], self.config.intermediate_size)

    def mlp(self, loader: WeightLoader, inner: int) -> Layer:
        return GatedMlp(loader, self.hidden, inner, activation=self.activation)

    @property
    def activation(self) -> Activation:
        return activation_named(self.config.hidden_act)

    def norm(self, loader: WeightLoader, size: int | None = None) -> Layer:
        return RmsNorm.load(loader, size or self.hidden, self.config.rms_norm_eps)

    def last_norm(self) -> Layer:
        return self.norm(self.loader[f"{self.root}.norm"])


class Windowed(LlamaLike):
    """A `LlamaLike` with a sliding window: in the layers that `layer_types` names, or in all."""

    def window(self, index: int) -> int | None:
        kinds = getattr(self.config, "layer_types", None)
        slides = not kinds or kinds[index] == "sliding_attention"
        return self.config.sliding_window if slides else None
