"""Cases for low-rank updates. A sequence's rows take turns at each adapter, and at none."""

from collections.abc import Sequence

from instep_kernels.comparisons.case import VOCABULARY, Case, Compute, Weights
from instep_kernels.handles import Act
from instep_kernels.low_rank import Site
from instep_kernels.ops import Ops


def _tolerance(kind: str) -> float:
    """Beside any other matrix, the factors and their inner product are rounded to 16 bits or 8."""
    return 1e-4 if kind == "float32" else 2e-2


def matmul(
    kind: str, outputs: tuple[int, ...], inputs: int, length: int, *, selects: bool = False
) -> Case:
    def build(weights: Weights) -> Compute:
        matrices = [weights.matrix(kind, count, inputs, bias=True) for count in outputs]
        sites = [
            Site(index=index, matrix=matrix, outputs=outputs[index], inputs=inputs)
            for index, matrix in enumerate(matrices)
        ]
        table = weights.adapters(sites)

        def compute(ops: Ops, x: Act) -> Sequence[Act]:
            x = ops.select_outputs(x) if selects else x
            return ops.add_low_rank(table, x, sites, ops.project(x, *matrices))

        return compute

    return Case(
        build=build,
        widths=(inputs,),
        length=length,
        tolerance=_tolerance(kind),
        coarse=True,
        selects=selects,
        adapted=True,
    )


def lookup(kind: str, width: int, first: int = 0, count: int = VOCABULARY) -> Case:
    def build(weights: Weights) -> Compute:
        matrix = weights.matrix(kind, count, width)
        sites = [Site(index=0, matrix=matrix, outputs=width, inputs=count, first_token=first)]
        table = weights.adapters(sites)
        return lambda ops: ops.add_low_rank(table, None, sites, [ops.embed(matrix, first)])

    return Case(build=build, length=40, tolerance=_tolerance(kind), adapted=True)
