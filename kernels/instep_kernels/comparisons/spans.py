"""Cases for the ops on whole sequences."""

from collections.abc import Sequence
from typing import get_args

from instep_kernels.comparisons.case import Case, Compute, Weights
from instep_kernels.handles import Act, Pooling
from instep_kernels.ops import Ops


def attention(
    heads: int, size: int, length: int, *, biased: bool = False, half: bool = False
) -> Case:
    def build(weights: Weights) -> Compute:
        bias = weights.vector(heads * (2 * length - 1), -3, 3) if biased else None
        scale = 2 / size**0.5
        return lambda ops, *inputs: [ops.attend_spans(*inputs, size, scale, bias=bias, half=half)]

    return Case(
        build=build,
        widths=(heads * size,) * 3,
        length=length,
        tolerance=3e-3 if half else 2e-5,
        whole_spans=True,
    )


def pooling(width: int, length: int) -> Case:
    def compute(ops: Ops, x: Act) -> Sequence[Act]:
        return [ops.pool(x, mode) for mode in get_args(Pooling)]

    return Case(
        build=lambda _: compute, widths=(width,), length=length, selects=True, whole_spans=True
    )


def look_up(kind: str, width: int) -> Case:
    def build(weights: Weights) -> Compute:
        table = weights.matrix(kind, 128, width)
        # A coarse input is a whole number of 64ths, from -127 to 127.
        return lambda ops, x: [
            ops.look_up(table, ops.clamp(ops.scale(ops.columns(x, 1, 1), 64), 0, 127))
        ]

    return Case(build=build, widths=(2,), coarse=True)
