"""Mixture-of-experts MLPs, however the checkpoint stores them."""

from instep_kernels.handles import Act, Activation, Matrix
from instep_kernels.mixer_ops import ExpertWeights
from instep_kernels.ops import Ops
from instep_workers.layers.parallel_linear import all_reduce
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import Ranges, moved


class Experts:
    """One layer's experts. Each tensor-parallel rank holds a slice of every one."""

    def __init__(
        self,
        loader: WeightLoader,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation,
        gated: bool = True,
    ) -> None:
        own = loader.own_columns(
            "down_proj" if "down_proj" in loader else "0.down_proj.weight", inner
        )
        held = loader.only_if(bool(own))

        def matrices(
            name: str, outputs: int, inputs: int, rows: Ranges | None = None
        ) -> list[Matrix]:
            columns = [own] if rows is None else None
            if name in loader:
                return held.stacked(name, count, outputs, inputs, rows=rows, columns=columns)
            with_bias = rows is not None or 0 in own
            return [
                held.matrix(
                    f"{i}.{name}", outputs, inputs, rows=rows, columns=columns, with_bias=with_bias
                )
                for i in range(count)
            ]

        fused = gated and "gate_up_proj" in loader
        self._shard, self._hidden, self._idle = loader.shard, hidden, not own
        self._weights = ExpertWeights(
            activation=activation,
            gate=matrices("gate_proj", inner, hidden, [own]) if gated and not fused else (),
            up=(
                matrices("gate_up_proj", 2 * inner, hidden, [own, moved(own, inner)])
                if fused
                else matrices("up_proj", inner, hidden, [own])
            ),
            down=matrices("down_proj", hidden, inner),
        )

    def __call__(self, ops: Ops, x: Act, routes: Act) -> Act:
        own = None if self._idle else ops.experts(x, routes, self._weights)
        return all_reduce(ops, self._shard, own, self._hidden)
