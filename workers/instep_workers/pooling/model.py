"""Joins an encoder or a decoder to the pooling, layers or head that make its result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from instep_core.checkpoint.pooling import ENCODERS, Dense, PoolingMode, PoolingModel
from instep_core.errors import ConfigError
from instep_kernels.handles import Act, Pooling
from instep_kernels.ops import Ops
from instep_workers.layers.decoder import Decoder, ForwardContext, Layer, ModelConfig
from instep_workers.layers.transformer import apply_all
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.loading.source import module_prefix
from instep_workers.models.bert import Encoder
from instep_workers.models.registry import builder_for

_MODES: dict[PoolingMode, Pooling] = {
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
# torch's `normalize` divides by no less.
_SHORTEST_LENGTH = 1e-12


@dataclass(frozen=True, slots=True)
class PooledModel:
    """A model with one row of results for each span. `Batch.outputs` are the first pooled rows."""

    body: Encoder | Decoder
    pooled: Callable[[ForwardContext], Act]
    layers: Sequence[Layer]

    def forward(self, ops: Ops) -> Sequence[Act]:
        ctx = ForwardContext(ops)
        return [apply_all(ctx, self.layers, self.pooled(ctx))]


def build_pooled(
    pooling: PoolingModel, config: ModelConfig, loader: WeightLoader, *, half: bool
) -> PooledModel:
    """With `half`, a GPU may round an encoder's keys and values to float16."""
    if config.model_type not in ENCODERS:
        return _on_decoder(pooling, config, loader)
    if pooling.head == "tokens":
        raise ConfigError(f"LogitScore needs a decoder, and {config.model_type!r} is an encoder.")
    return _on_encoder(pooling, Encoder(config, loader, half=half), loader)


def _on_encoder(pooling: PoolingModel, encoder: Encoder, loader: WeightLoader) -> PooledModel:
    layers = [encoder.load_classifier()] if pooling.head else _load_modules(pooling, loader)

    def pooled(ctx: ForwardContext) -> Act:
        if pooling.head or pooling.modes == ("cls",):
            return encoder.states(ctx, outputs_only=True)
        return _pool(ctx.ops, encoder.states(ctx), pooling.modes)

    return PooledModel(encoder, pooled, layers)


def _on_decoder(pooling: PoolingModel, config: ModelConfig, loader: WeightLoader) -> PooledModel:
    if pooling.head != "tokens":
        # Such a checkpoint has no LM head, even if the model that it was tuned from had its own.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
        loader["lm_head"].ignore()
    decoder = builder_for({"model_type": config.model_type})(config, loader)
    if pooling.score_tokens:
        layers = [decoder.head, _logit_score(*pooling.score_tokens, decoder.vocab_size)]
    elif pooling.head:
        score = loader.matrix("score", 1, decoder.hidden_size, keep_precision=True)
        layers = [lambda ctx, x: ctx.ops.linear(x, score)]
    else:
        layers = _load_modules(pooling, loader)

    def pooled(ctx: ForwardContext) -> Act:
        states = decoder.norm(ctx, apply_all(ctx, decoder.layers, decoder.embed(ctx)))
        return _pool(ctx.ops, states, pooling.modes or ("lasttoken",))

    return PooledModel(decoder, pooled, layers)


def _pool(ops: Ops, states: Act, modes: Sequence[PoolingMode]) -> Act:
    vectors = [
        ops.select_outputs(states) if mode == "cls" else ops.pool(states, _MODES[mode])
        for mode in modes
    ]
    return ops.concat(*vectors) if vectors[1:] else vectors[0]


def _logit_score(true: int, false: int | None, vocab_size: int) -> Layer:
    if max(true, false or 0) >= vocab_size:
        raise ConfigError(
            f"LogitScore names the token id {max(true, false or 0)}; "
            f"expected 0 to {vocab_size - 1}."
        )

    def score(ctx: ForwardContext, logits: Act) -> Act:
        ops = ctx.ops
        if false is None:
            return ops.columns(logits, true, 1)
        return ops.add(ops.columns(logits, true, 1), ops.scale(ops.columns(logits, false, 1), -1))

    return score


def _load_modules(pooling: PoolingModel, loader: WeightLoader) -> list[Layer]:
    layers, width = [], pooling.width
    # From the last, whose width is known.
    for index, module in reversed(list(enumerate(pooling.layers))):
        if isinstance(module, Dense):
            layers.append(_load_dense(module, loader[module_prefix(index)]))
            width = module.inputs
        else:
            layers.append(_normalize(width))
    return layers[::-1]


def _load_dense(dense: Dense, loader: WeightLoader) -> Layer:
    if dense.bias != ("linear.bias" in loader):
        raise ConfigError(
            f"{dense.weights} has {'no' if dense.bias else 'a'} bias, unlike its config.json. "
            "The files may be from different models."
        )
    matrix = loader.matrix("linear", dense.outputs, dense.inputs, keep_precision=True)
    if dense.activation == "identity":
        return lambda ctx, x: ctx.ops.linear(x, matrix)
    return lambda ctx, x: ctx.ops.activate(ctx.ops.linear(x, matrix), "tanh")


def _normalize(width: int) -> Layer:
    """A vector's length is its root mean square times the root of its width."""
    epsilon, factor = _SHORTEST_LENGTH * _SHORTEST_LENGTH / width, 1 / math.sqrt(width)
    return lambda ctx, x: ctx.ops.scale(ctx.ops.rms_norm(x, None, epsilon), factor)
