"""BERT and the encoders of its shape: RoBERTa, XLM-R and MPNet."""

import math
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from instep_kernels.batch import Ints
from instep_kernels.handles import Act, Matrix, Vector
from instep_workers.layers.decoder import ForwardContext, Layer, ModelConfig
from instep_workers.layers.transformer import activation_named
from instep_workers.layers.weight_loader import WeightLoader

# MPNet's distances from which each bucket starts: one by one, then by steps of the root of two.
_BUCKET_STARTS = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)
# MPNet's code fixes this, whatever its configuration says.
_MPNET_PAD = 1


@dataclass(frozen=True, slots=True)
class _Names:
    """Of the tensors in which the families differ."""

    root: str
    heads: tuple[str, str, str] = ("self.query", "self.key", "self.value")
    output: str = "output.dense"
    norm: str = "output.LayerNorm"


_NAMES = {
    "bert": _Names("bert"),
    **dict.fromkeys(("camembert", "roberta", "xlm-roberta"), _Names("roberta")),
    "mpnet": _Names("mpnet", ("attn.q", "attn.k", "attn.v"), "attn.o", "LayerNorm"),
}


def _layer_norm(config: ModelConfig, loader: WeightLoader) -> Layer:
    """The first BERT checkpoints have TensorFlow's names."""
    names = ("gamma", "beta") if "gamma" in loader else ("weight", "bias")
    weight, bias = (loader.vector(name, config.hidden_size) for name in names)
    return lambda ctx, x: ctx.ops.layer_norm(x, weight, bias, config.layer_norm_eps)


class _Block:
    """Attention and an MLP, each with a norm after its residual sum."""

    def __init__(
        self, config: ModelConfig, loader: WeightLoader, bias: Vector | None, half: bool
    ) -> None:
        names, attention = _NAMES[config.model_type], loader["attention"]
        hidden, inner = config.hidden_size, config.intermediate_size
        self._heads = [attention.matrix(name, hidden, hidden) for name in names.heads]
        self._head_size, self._bias = hidden // config.num_attention_heads, bias
        self._half = half
        self._output = attention.matrix(names.output, hidden, hidden)
        self._attention_norm = _layer_norm(config, attention[names.norm])
        self._up = loader.matrix("intermediate.dense", inner, hidden)
        self._activation = activation_named(config.hidden_act)
        self._down = loader.matrix("output.dense", hidden, inner)
        self._mlp_norm = _layer_norm(config, loader["output.LayerNorm"])

    def __call__(self, ctx: ForwardContext, x: Act, *, outputs_only: bool = False) -> Act:
        ops, size = ctx.ops, self._head_size
        queries, keys, values = ops.project(x, *self._heads)
        attended = ops.attend_spans(
            queries, keys, values, size, 1 / math.sqrt(size), bias=self._bias, half=self._half
        )
        if outputs_only:
            x, attended = ops.select_outputs(x), ops.select_outputs(attended)
        x = self._attention_norm(ctx, ops.add(x, ops.linear(attended, self._output)))
        inner = ops.activate(ops.linear(x, self._up), self._activation)
        return self._mlp_norm(ctx, ops.add(x, ops.linear(inner, self._down)))


class Encoder:
    """A bidirectional encoder, which reads each sequence whole and keeps no cache."""

    def __init__(self, config: ModelConfig, loader: WeightLoader, *, half: bool) -> None:
        """With `half`, a GPU's attention multiplies in float16."""
        family, hidden = config.model_type, config.hidden_size
        if hidden % config.num_attention_heads:
            raise ValueError(f"{hidden} columns are not {config.num_attention_heads} whole heads")
        if config.num_hidden_layers < 1:
            raise ValueError("it has no layers")
        self._config, self._loader = config, loader
        root = _NAMES[family].root
        self._root = (
            loader[root] if f"{root}.embeddings.word_embeddings.weight" in loader else loader
        )
        # The heads of pretraining. Only a classifier reads the pooler.
        for spare in (loader["cls"], loader["lm_head"], self._root["pooler"]):
            spare.ignore()

        self._pad: int | None = {"bert": None, "mpnet": _MPNET_PAD}.get(family, config.pad_token_id)
        positions = config.max_position_embeddings
        self.vocab_size: int = config.vocab_size
        self.max_context: int = positions if self._pad is None else positions - self._pad - 1

        tables = self._root["embeddings"]
        self._words = tables.matrix("word_embeddings", config.vocab_size, hidden)
        self._positions = tables.matrix(
            "position_embeddings", positions, hidden, keep_precision=True
        )
        self._type_count: int = 0 if family == "mpnet" else config.type_vocab_size
        self._types: Matrix | None = None
        if self._type_count:
            self._types = tables.matrix(
                "token_type_embeddings", self._type_count, hidden, keep_precision=True
            )
        self._norm = _layer_norm(config, tables["LayerNorm"])

        bias = self._relative_bias() if family == "mpnet" else None
        stack = self._root.stack("encoder.layer", config.num_hidden_layers)
        self._blocks = [_Block(config, layer, bias, half) for layer in stack]

    def indices(self, tokens: Ints, second_start: int) -> NDArray[np.float32]:
        """What `states` takes as the step's input: one sequence's positions and token types."""
        indices = np.zeros((len(tokens), 2), np.float32)
        if self._pad is None:
            indices[:, 0] = np.arange(len(tokens))
        else:
            # Positions count on from the padding's own, which a padding token in a text keeps.
            counted = tokens != self._pad
            indices[:, 0] = np.cumsum(counted) * counted + self._pad
        indices[second_start:, 1] = self._type_count > 1
        return indices

    def states(self, ctx: ForwardContext, *, outputs_only: bool = False) -> Act:
        """The last hidden states. With `outputs_only`, the last MLP skips all other rows."""
        ops = ctx.ops
        indices, x = ops.input(0, 2), ops.embed(self._words)
        if self._type_count:
            x = ops.add(x, ops.look_up(self._types, ops.columns(indices, 1, 1)))
        x = self._norm(ctx, ops.add(x, ops.look_up(self._positions, ops.columns(indices, 0, 1))))
        for block in self._blocks[:-1]:
            x = block(ctx, x)
        return self._blocks[-1](ctx, x, outputs_only=outputs_only)

    def load_classifier(self) -> Layer:
        """From a first token's state to one logit."""
        hidden, loader = self._config.hidden_size, self._loader
        bert = self._config.model_type == "bert"
        inner = self._root["pooler"] if bert else loader["classifier"]
        dense = inner.matrix("dense", hidden, hidden, keep_precision=True)
        name = "classifier" if bert else "classifier.out_proj"
        score = loader.matrix(name, 1, hidden, keep_precision=True)
        return lambda ctx, x: ctx.ops.linear(
            ctx.ops.activate(ctx.ops.linear(x, dense), "tanh"), score
        )

    def _relative_bias(self) -> Vector:
        """By head and distance, as `Ops.attend_spans` takes it. All layers share it."""
        shape = self._config.relative_attention_num_buckets, self._config.num_attention_heads
        by_bucket = self._root.tensor("encoder.relative_attention_bias.weight", *shape)
        buckets = [
            bisect_right(_BUCKET_STARTS, abs(distance)) - 1 + len(_BUCKET_STARTS) * (distance < 0)
            for distance in range(1 - self.max_context, self.max_context)
        ]
        return self._root.as_vector(by_bucket[buckets].T)
