"""Layers that several architectures share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from instep_core.errors import ConfigError
from instep_kernels.handles import Act, Activation, Matrix, Vector
from instep_workers.layers.decoder import ForwardContext, Layer, ModelConfig
from instep_workers.layers.kinds import ACTIVATIONS
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import moved, widened


def activation_named(name: str) -> Activation:
    """From a configuration's spelling."""
    if name not in ACTIVATIONS:
        raise ConfigError(
            f"The activation {name!r} is not supported; expected one of {', '.join(ACTIVATIONS)}."
        )
    return ACTIVATIONS[name]


@dataclass(frozen=True, slots=True)
class RmsNorm:
    weight: Vector
    epsilon: float

    @classmethod
    def load(cls, loader: WeightLoader, size: int, epsilon: float) -> "RmsNorm":
        return cls(loader.vector("weight", size), epsilon)

    @classmethod
    def load_centred(cls, loader: WeightLoader, size: int, epsilon: float) -> "RmsNorm":
        """For a checkpoint that holds each weight less one."""
        return cls(loader.as_vector(loader.tensor("weight", size).float() + 1), epsilon)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        return ctx.ops.rms_norm(x, self.weight, self.epsilon)


@dataclass(frozen=True, slots=True)
class Block:
    """A residual block.

    Adds each branch's output to the residual stream in turn. A branch is a chain of layers.
    """

    branches: Sequence[Sequence[Layer]]

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        for branch in self.branches:
            x = ctx.ops.add(x, apply_all(ctx, branch, x))
        return x


def apply_all(ctx: ForwardContext, layers: Sequence[Layer], x: Act) -> Act:
    for layer in layers:
        x = layer(ctx, x)
    return x


def scaled_by(factor: float) -> Layer:
    return lambda ctx, x: x if factor == 1 else ctx.ops.scale(x, factor)


def soft_capped(ctx: ForwardContext, x: Act, cap: float | None) -> Act:
    """`cap * tanh(x / cap)`, or `x` if there is no cap."""
    ops = ctx.ops
    return ops.scale(ops.activate(ops.scale(x, 1 / cap), "tanh"), cap) if cap else x


def head_size_of(config: ModelConfig) -> int:
    size: int = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    return size


def _load_projections(
    loader: WeightLoader,
    names: Sequence[str],
    outputs: Sequence[int],
    own: Sequence[range],
    inputs: int,
) -> list[Matrix]:
    """The rows `own` of several matrices. Under one name, they lie one after another."""
    if len(set(names)) > 1:
        parts = zip(names, outputs, own, strict=True)
        return [loader.matrix(name, size, inputs, rows=[rows]) for name, size, rows in parts]
    places = [moved(rows, sum(outputs[:index])) for index, rows in enumerate(own)]
    return [loader.matrix(names[0], sum(outputs), inputs, rows=[rows]) for rows in places]


class Attention:
    """Causal grouped-query attention over the paged KV cache, sharded by head."""

    def __init__(
        self,
        config: ModelConfig,
        loader: WeightLoader,
        *,
        on_queries: Sequence[Layer] = (),
        on_keys: Sequence[Layer] = (),
        window: int | None = None,
        output_name: str = "o_proj",
        inputs: int | None = None,
        fused_name: str | None = None,
        scale: float | None = None,
        bidirectional: bool = False,
        sinks_name: str | None = None,
    ) -> None:
        """`fused_name` is one matrix of queries, keys and values. `bidirectional` is for images."""
        hidden, size = config.hidden_size, head_size_of(config)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        own, own_kv = loader.shard.attention(heads, kv_heads)
        self._projections = _load_projections(
            loader,
            [fused_name] * 3 if fused_name else ["q_proj", "k_proj", "v_proj"],
            [heads * size, kv_heads * size, kv_heads * size],
            [widened(own, size), widened(own_kv, size), widened(own_kv, size)],
            inputs or hidden,
        )
        gather = loader.shard.gather_attention(heads, kv_heads, size)
        self._output = GatheredLinear(loader, output_name, hidden, heads * size, gather)
        self._on_queries, self._on_keys = on_queries, on_keys
        self._cache = loader.kv_layer(kv_heads, own_kv, size, window)
        self._scale = 1 / math.sqrt(size) if scale is None else scale
        self._bidirectional = bidirectional
        self._sinks = loader.vector(sinks_name, heads, [own]) if sinks_name else None

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        queries, keys, values = ops.project(x, *self._projections)
        # Queries first, so that a GPU can rotate them as it stores the keys.
        queries = apply_all(ctx, self._on_queries, queries)
        self._store(ctx, keys, values)
        attended = ops.attend(
            queries, self._cache, self._scale, bidirectional=self._bidirectional, sinks=self._sinks
        )
        return self._output(ops, attended)

    def store_kv(self, ctx: ForwardContext, x: Act) -> None:
        """Stores the keys and values, and does not attend."""
        self._store(ctx, *ctx.ops.project(x, *self._projections[1:]))

    def _store(self, ctx: ForwardContext, keys: Act, values: Act) -> None:
        ctx.ops.store_kv(apply_all(ctx, self._on_keys, keys), values, self._cache)


class GatedMlp:
    """A gated MLP, such as SwiGLU, sharded along its intermediate size."""

    def __init__(
        self,
        loader: WeightLoader,
        hidden: int,
        inner: int,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        activation: Activation = "silu",
    ) -> None:
        """If the first two `names` are equal, that matrix is gate and up, in that order."""
        own = loader.shard.split(inner)
        self._activation = activation
        self._gate, self._up = _load_projections(loader, names[:2], [inner] * 2, [own] * 2, hidden)
        self._down = GatheredLinear(loader, names[2], hidden, inner, loader.shard.gather(inner))

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        gate, up = ctx.ops.project(x, self._gate, self._up)
        return self._down(ctx.ops, ctx.ops.gate(gate, up, self._activation))
