"""Recurrent layers and experts.

A recurrent op starts each span from the slot in `Batch.state_reads` and saves to the slots in
`Batch.state_writes`. How it arranges a layer's values within a slot is the back end's affair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from instep_kernels.cache_layers import StateLayer
from instep_kernels.collectives import AllGather
from instep_kernels.handles import Act, Activation, Matrix, Vector


@dataclass(frozen=True, slots=True, kw_only=True)
class Convolution:
    """A causal depthwise convolution's weights and state."""

    taps: Vector
    """A weight for each channel of the oldest row, and so on up to the current row."""
    bias: Vector | None = None
    silu: bool = False
    state: StateLayer
    """All channels of one row fewer than there are taps."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Decay:
    """A head's step is `softplus(dt + step_bias)`, and its state shrinks by `exp(step * rate)`."""

    rates: Vector
    """Negative, one for each head."""
    step_bias: Vector


@dataclass(frozen=True, slots=True, kw_only=True)
class Mamba2:
    """A Mamba2 layer's parameters and state."""

    decay: Decay
    step_limits: tuple[float, float]
    skip: Vector
    """For each head, how much of its input is added to its output."""
    groups: int
    """Neighbouring heads share one group's B and C."""
    state: StateLayer
    """A group's columns of B times all columns of x."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GatedDelta:
    """A Gated DeltaNet layer's parameters and state."""

    decay: Decay
    key_heads: int
    tiled: bool = False
    """Value head j pairs with key head `j % key_heads`. Otherwise neighbours share a key head."""
    state: StateLayer
    """One key head's columns times all columns of the values."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    """A mixture-of-experts router: top-k by score, with ties to the lowest id."""

    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: Vector | None = None
    """Added to the scores for selection, but not for weighting."""
    groups: int = 1
    chosen_groups: int = 1
    """Only experts in the groups whose two best scores have the highest sums can be chosen."""
    renormalize: bool = False
    """Makes the chosen scores add up to one, before the two scales."""
    scale: float = 1.0
    expert_scales: Vector | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ClampedSwiglu:
    """gpt-oss's gating: `gate * sigmoid(slope * gate) * (up + 1)`.

    The gate is first capped at `limit`, and `up` is held within `limit` of zero.
    """

    slope: float
    limit: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertWeights:
    """The MLPs of a mixture-of-experts layer.

    Each is `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` with no gate.
    """

    activation: Activation | ClampedSwiglu
    """A `ClampedSwiglu` needs a gate."""
    gate: Sequence[Matrix] = ()
    up: Sequence[Matrix]
    """With twice as many outputs as it gives activations, the first half is the gate."""
    down: Sequence[Matrix]


class MixerOps(Protocol):
    """The recurrent and mixture-of-experts half of `Ops`."""

    def convolve(self, x: Act, layer: Convolution) -> Act:
        """Causal, and each channel by itself."""

    def mamba2(self, x: Act, b: Act, c: Act, dt: Act, layer: Mamba2) -> Act:
        """For each head, `S = decay * S + outer(b, step * x)`, giving `c @ S + skip * x`."""

    def gated_delta(
        self, queries: Act, keys: Act, values: Act, dt: Act, beta: Act, layer: GatedDelta
    ) -> Act:
        """For each value head, `S *= decay`, then `S += outer(k, sigmoid(beta) * (v - k @ S))`.

        It gives `q @ S / sqrt(len(q))`. Queries and keys are scaled to unit length first.
        """

    def deinterleave(self, x: Act, size: int) -> tuple[Act, Act]:
        """The even runs of `size` columns, and the odd ones."""

    def route(self, logits: Act, routing: Routing) -> Act:
        """The ids of each row's experts, best first, then their weights."""

    def experts(
        self, x: Act, routes: Act, weights: ExpertWeights, gather: AllGather | None = None
    ) -> Act:
        """The weighted sum of each row's experts.

        With `gather`, this rank has only some outputs of each `gate` and `up`, and their
        activations are gathered before `down`.
        """
