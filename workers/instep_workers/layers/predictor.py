"""The parts of a multi-token prediction (MTP) layer, which each family loads in its own way."""

from dataclasses import dataclass
from typing import Protocol

from instep_kernels.handles import Act, Matrix
from instep_workers.layers.decoder import ForwardContext, Layer


class CachingAttention(Protocol):
    """An attention layer that can fill its cache without attending."""

    def __call__(self, ctx: ForwardContext, x: Act) -> Act: ...

    def store_kv(self, ctx: ForwardContext, x: Act) -> None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Predictor:
    """One decoder layer over a token's embedding and the hidden state before it."""

    token_norm: Layer
    feature_norm: Layer
    blend: Matrix
    """From those two norms' outputs, side by side, to the layer's input."""
    input_norm: Layer
    attention: CachingAttention
    mlp_norm: Layer
    mlp: Layer
    last_norm: Layer
