"""Mixture-of-experts MLPs, however the checkpoint stores them."""

from dataclasses import dataclass

from instep_kernels.handles import Act, Activation, Matrix
from instep_kernels.mixer_ops import ClampedSwiglu, ExpertWeights, Routing
from instep_kernels.ops import Ops
from instep_workers.layers.decoder import ForwardContext, Layer
from instep_workers.layers.parallel_linear import gathered
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import moved


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertNames:
    """Where a checkpoint keeps a mixture of experts.

    Each matrix is either one tensor for all experts, or one under each expert's number.
    """

    router: str = "gate"
    experts: str | None = "experts"
    """The module that holds the matrices, if they have one of their own."""
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    gate_up: str = "gate_up_proj"
    """The gate and then the up projection, which a checkpoint may have in place of the two."""


_USUAL_NAMES = ExpertNames()


class Experts:
    """One layer's experts. A tensor-parallel rank holds some outputs of each of their matrices.

    So ranks have equal work whichever experts a step chooses, and each adds up its own columns of
    a token's experts in the order that one rank would.
    """

    def __init__(
        self,
        loader: WeightLoader,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation | ClampedSwiglu,
        gated: bool = True,
        names: ExpertNames = _USUAL_NAMES,
    ) -> None:
        shard = loader.shard
        weights = self.load(loader, count, hidden, inner, activation, gated, names)
        self._weights = loader.backend.pool_experts(weights) if loader.backend else weights
        self._gather_inner, self._gather_outputs = shard.gather(inner), shard.gather(hidden)

    @staticmethod
    def load(
        loader: WeightLoader,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation | ClampedSwiglu,
        gated: bool,
        names: ExpertNames,
    ) -> ExpertWeights:
        """This rank's outputs of each matrix."""

        def matrices(name: str, outputs: int, inputs: int, *rows: range) -> list[Matrix]:
            if name in loader:
                return loader.stacked(name, count, outputs, inputs, rows=rows)
            return [loader.matrix(f"{i}.{name}", outputs, inputs, rows=rows) for i in range(count)]

        shard, fused = loader.shard, gated and names.gate_up in loader
        own = shard.split(inner)
        return ExpertWeights(
            activation=activation,
            gate=matrices(names.gate, inner, hidden, own) if gated and not fused else (),
            up=(
                matrices(names.gate_up, 2 * inner, hidden, own, moved(own, inner))
                if fused
                else matrices(names.up, inner, hidden, own)
            ),
            down=matrices(names.down, hidden, inner, shard.split(hidden)),
        )

    def __call__(self, ops: Ops, x: Act, routes: Act) -> Act:
        own = ops.experts(x, routes, self._weights, self._gather_inner)
        return gathered(ops, own, self._gather_outputs)


class RoutedExperts:
    """A mixture-of-experts layer: a router, its experts, and perhaps an MLP for every token."""

    def __init__(
        self,
        loader: WeightLoader,
        count: int,
        hidden: int,
        inner: int,
        routing: Routing,
        activation: Activation,
        *,
        names: ExpertNames = _USUAL_NAMES,
        shared: Layer | None = None,
    ) -> None:
        self._router = loader.matrix(names.router, count, hidden, keep_precision=True)
        matrices = loader[names.experts] if names.experts else loader
        self._experts = Experts(matrices, count, hidden, inner, activation, names=names)
        self._routing, self._shared = routing, shared

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        routed = self._experts(ops, x, ops.route(ops.linear(x, self._router), self._routing))
        return ops.add(routed, self._shared(ctx, x)) if self._shared else routed
