"""Layers that several architectures share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from instep_core.errors import ConfigError
from instep_kernels.handles import Act, Activation, Vector
from instep_workers.layers.decoder import Layer, ModelConfig, Pass
from instep_workers.layers.parallel_linear import RowParallelLinear
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.parallel.share import widened

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "relu2",
}


def activation_named(name: str) -> Activation:
    """From a configuration's spelling."""
    if name not in _ACTIVATIONS:
        raise ConfigError(
            f"The activation {name!r} is not supported; expected one of {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


@dataclass(frozen=True, slots=True)
class RmsNorm:
    weight: Vector
    epsilon: float

    @classmethod
    def load(cls, parts: WeightLoader, size: int, epsilon: float) -> "RmsNorm":
        return cls(parts.vector("weight", size), epsilon)

    def __call__(self, run: Pass, x: Act) -> Act:
        return run.ops.rms_norm(x, self.weight, self.epsilon)


@dataclass(frozen=True, slots=True)
class Block:
    """Adds each branch's output to the residual stream in turn. A branch is a chain of layers."""

    branches: Sequence[Sequence[Layer]]

    def __call__(self, run: Pass, x: Act) -> Act:
        for branch in self.branches:
            x = run.ops.add(x, apply_all(run, branch, x))
        return x


def apply_all(run: Pass, layers: Sequence[Layer], x: Act) -> Act:
    for layer in layers:
        x = layer(run, x)
    return x


def head_size_of(config: ModelConfig) -> int:
    size: int = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    return size


class Attention:
    """Causal attention with grouped heads."""

    def __init__(
        self,
        config: ModelConfig,
        parts: WeightLoader,
        *,
        on_queries: Sequence[Layer] = (),
        on_keys: Sequence[Layer] = (),
        window: int | None = None,
        output_name: str = "o_proj",
        inputs: int | None = None,
    ) -> None:
        hidden, size = config.hidden_size, head_size_of(config)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        own, own_kv = parts.share.attention(heads, kv_heads)
        queries, keys = [widened(own, size)], [widened(own_kv, size)]
        self._projections = (
            parts.matrix("q_proj", heads * size, inputs or hidden, rows=queries),
            parts.matrix("k_proj", kv_heads * size, inputs or hidden, rows=keys),
            parts.matrix("v_proj", kv_heads * size, inputs or hidden, rows=keys),
        )
        self._output = RowParallelLinear(parts, output_name, hidden, heads * size, queries)
        self._on_queries, self._on_keys = on_queries, on_keys
        self._cache = parts.kv_layer(len(own_kv), size, window)
        self._scale = 1 / math.sqrt(size)

    def __call__(self, run: Pass, x: Act) -> Act:
        ops = run.ops
        queries, keys, values = ops.project(x, *self._projections)
        self._store(run, keys, values)
        queries = apply_all(run, self._on_queries, queries)
        return self._output(ops, ops.attend(queries, self._cache, self._scale))

    def remember(self, run: Pass, x: Act) -> None:
        """Stores the keys and values, and does not attend."""
        self._store(run, *run.ops.project(x, *self._projections[1:]))

    def _store(self, run: Pass, keys: Act, values: Act) -> None:
        run.ops.store_kv(apply_all(run, self._on_keys, keys), values, self._cache)


class GatedMlp:
    def __init__(
        self,
        parts: WeightLoader,
        hidden: int,
        inner: int,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        activation: Activation = "silu",
    ) -> None:
        own = parts.own_columns(f"{names[2]}.weight", inner)
        held = parts.only_if(bool(own))
        self._activation, self._idle = activation, not own
        self._gate = held.matrix(names[0], inner, hidden, rows=[own])
        self._up = held.matrix(names[1], inner, hidden, rows=[own])
        self._down = RowParallelLinear(parts, names[2], hidden, inner, [own])

    def __call__(self, run: Pass, x: Act) -> Act:
        if self._idle:
            return self._down(run.ops, None)
        gate, up = run.ops.project(x, self._gate, self._up)
        return self._down(run.ops, run.ops.gate(gate, up, self._activation))
