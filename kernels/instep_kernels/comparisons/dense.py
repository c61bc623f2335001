"""Cases for matmuls and the ops between them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from instep_kernels.cache_layers import RowLayer
from instep_kernels.comparisons.case import FLOATS, VOCABULARY, Case, Compute, Weights
from instep_kernels.handles import Act, Activation
from instep_kernels.ops import Ops

# Tensor cores cut off what they shift out of a sum, where the host rounds.
_SUMMED = 1e-4
_TO_BFLOAT16 = 6e-3


def matmul(
    kind: str, outputs: tuple[int, ...], inputs: int, length: int, *, bias: bool = False
) -> Case:
    def build(weights: Weights) -> Compute:
        matrices = [weights.matrix(kind, count, inputs, bias=bias) for count in outputs]
        return lambda ops, x: ops.project(x, *matrices)

    tolerance = _SUMMED if kind in FLOATS else _TO_BFLOAT16
    return Case(build=build, widths=(inputs,), length=length, tolerance=tolerance, coarse=True)


def gated_matmul(kind: str, outputs: int, inputs: int, length: int, *, bias: bool = False) -> Case:
    """The first half of an MLP, which a GPU does in one launch if the step is small."""

    def build(weights: Weights) -> Compute:
        gate, up = (weights.matrix(kind, outputs, inputs, bias=bias) for _ in range(2))

        def compute(ops: Ops, x: Act) -> Sequence[Act]:
            gates, values = ops.project(x, gate, up)
            return [ops.gate(gates, values, "silu")]

        return compute

    tolerance = 2 * (_SUMMED if kind in FLOATS else _TO_BFLOAT16)
    return Case(build=build, widths=(inputs,), length=length, tolerance=tolerance, coarse=True)


def head_matmul(kind: str, heads: int, outputs: int, inputs: int, rest: int, length: int) -> Case:
    """Each head has `rest` columns that pass by its weight."""

    def build(weights: Weights) -> Compute:
        matrices = [weights.matrix(kind, outputs, inputs) for _ in range(heads)]
        return lambda ops, x: [ops.project_heads(x, matrices)]

    return replace(matmul(kind, (), inputs, length), build=build, widths=(heads * (inputs + rest),))


def embedding(kind: str, width: int, first: int | None = None, count: int = VOCABULARY) -> Case:
    def build(weights: Weights) -> Compute:
        table = weights.matrix(kind, count, width)
        return lambda ops: [ops.embed(table, first)]

    return Case(build=build, tolerance=1e-6)


def arithmetic(width: int) -> Case:
    def compute(ops: Ops, a: Act, b: Act) -> Sequence[Act]:
        return [ops.add(a, b), ops.multiply(a, b), ops.scale(a, 1.7), ops.clamp(a, -0.5, 1)]

    return Case(build=lambda _: compute, widths=(width, width), tolerance=0)


def activation(kind: Activation, width: int) -> Case:
    def compute(ops: Ops, a: Act, b: Act) -> Sequence[Act]:
        small, large = (ops.activate(ops.scale(a, factor), kind) for factor in (1e-3, 100))
        return [small, large, ops.gate(a, b, kind)]

    return Case(build=lambda _: compute, widths=(width, width))


def rearrangement(width: int, run: int) -> Case:
    def compute(ops: Ops, a: Act, b: Act) -> Sequence[Act]:
        joined = ops.concat(ops.columns(a, 3, width // 2), b)
        return [joined, *ops.deinterleave(a, run), ops.place_images(a)]

    return Case(build=lambda _: compute, widths=(width, width), tolerance=0, image=range(9, 14))


def selection(width: int) -> Case:
    def build(weights: Weights) -> Compute:
        head = weights.matrix("float32", 24, width)
        return lambda ops, x: [ops.linear(ops.select_outputs(x), head)]

    return Case(build=build, widths=(width,), selects=True)


def norms(width: int, run: int) -> Case:
    def build(weights: Weights) -> Compute:
        wide, narrow, bias = weights.vector(width), weights.vector(run), weights.vector(width)

        def compute(ops: Ops, a: Act, b: Act) -> Sequence[Act]:
            residual = ops.add(a, b)
            return [
                ops.rms_norm(residual, wide, 1e-5),
                residual,
                ops.rms_norm(a, narrow, 0.1),
                ops.rms_norm(a, wide, 1e-6, run),
                ops.rms_norm(ops.scale(a, 1e12), None, 1e-6, run),
                ops.layer_norm(ops.clamp(a, 0, 9), wide, bias, 1e-5),
            ]

        return compute

    return Case(build=build, widths=(width, width))


def rotation(heads: int, size: int, pairs: int, axes: int = 1) -> Case:
    def build(weights: Weights) -> Compute:
        # Large, for the angles of a long sequence.
        frequencies = [weights.vector(pairs, 0, 5000) for _ in range(axes)]

        def compute(ops: Ops, x: Act) -> Sequence[Act]:
            angles = ops.concat(*(ops.rotary_angles(each, 1.2) for each in frequencies))
            return [angles, ops.rotate(x, angles, size, axes), ops.rotate_pairs(x, angles, size)]

        return compute

    return Case(build=build, widths=(heads * size,))


def multimodal_angles(pairs: int, row_pairs: int, column_pairs: int) -> Case:
    def build(weights: Weights) -> Compute:
        frequencies = weights.vector(pairs, 0, 5000)
        return lambda ops, x: [ops.multimodal_angles(frequencies, 1.2, row_pairs, column_pairs)]

    return Case(build=build, widths=(pairs,))


def stored_rows(width: int, dtype: torch.dtype) -> Case:
    layer = RowLayer(width)

    def compute(ops: Ops, x: Act) -> Sequence[Act]:
        ops.store_rows(x, layer)
        return [ops.previous_rows(layer)]

    return Case(
        build=lambda _: compute, widths=(width,), layers=(layer,), kv_dtype=dtype, tolerance=0
    )
