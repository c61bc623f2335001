"""Mixture-of-experts MLPs, however the checkpoint stores them."""

from instep_kernels.handles import Act, Activation, Matrix
from instep_kernels.mixer_ops import ExpertWeights
from instep_kernels.ops import Ops
from instep_workers.layers.parallel_linear import gathered
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import moved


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
        activation: Activation,
        gated: bool = True,
    ) -> None:
        def matrices(name: str, outputs: int, inputs: int, *rows: range) -> list[Matrix]:
            if name in loader:
                return loader.stacked(name, count, outputs, inputs, rows=rows)
            return [loader.matrix(f"{i}.{name}", outputs, inputs, rows=rows) for i in range(count)]

        shard, fused = loader.shard, gated and "gate_up_proj" in loader
        own = shard.split(inner)
        weights = ExpertWeights(
            activation=activation,
            gate=matrices("gate_proj", inner, hidden, own) if gated and not fused else (),
            up=(
                matrices("gate_up_proj", 2 * inner, hidden, own, moved(own, inner))
                if fused
                else matrices("up_proj", inner, hidden, own)
            ),
            down=matrices("down_proj", hidden, inner, shard.split(hidden)),
        )
        self._weights = loader.backend.pool_experts(weights) if loader.backend else weights
        self._gather_inner, self._gather_outputs = shard.gather(inner), shard.gather(hidden)

    def __call__(self, ops: Ops, x: Act, routes: Act) -> Act:
        own = ops.experts(x, routes, self._weights, self._gather_inner)
        return gathered(ops, own, self._gather_outputs)
