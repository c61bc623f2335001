"""Cases for recurrent layers and experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from instep_kernels.cache_layers import StateLayer
from instep_kernels.comparisons.case import Case, Compute, Weights
from instep_kernels.handles import Act, Activation, Matrix
from instep_kernels.mixer_ops import (
    ClampedSwiglu,
    Convolution,
    Decay,
    ExpertWeights,
    GatedDelta,
    Mamba2,
    Routing,
)
from instep_kernels.ops import Ops
from instep_kernels.scan_layout import ScanShape

_LENGTH = 9
_SCAN_LENGTH = 35
"""Two chunks and some of a third."""


def convolution(width: int, taps: int, *, plain: bool = False) -> Case:
    state = StateLayer((taps - 1) * width)

    def build(weights: Weights) -> Compute:
        bias = None if plain else weights.vector(width)
        layer = Convolution(
            taps=weights.vector(taps * width), bias=bias, silu=not plain, state=state
        )
        return lambda ops, x: [ops.convolve(x, layer)]

    return Case(build=build, widths=(width,), layers=(state,), length=_LENGTH)


def _decay(weights: Weights, heads: int) -> Decay:
    return Decay(rates=weights.vector(heads, -1, -0.05), step_bias=weights.vector(heads, -3, 1))


def mamba2(heads: int, size: int, groups: int, depth: int) -> Case:
    state = ScanShape(heads=heads, size=size, key_heads=groups, depth=depth).state_layer()

    def build(weights: Weights) -> Compute:
        layer = Mamba2(
            decay=_decay(weights, heads),
            step_limits=(0.1, 1.0),
            skip=weights.vector(heads),
            groups=groups,
            state=state,
        )
        return lambda ops, *inputs: [ops.mamba2(*inputs, layer=layer)]

    widths = heads * size, groups * depth, groups * depth, heads
    return Case(build=build, widths=widths, layers=(state,), length=_SCAN_LENGTH)


def gated_delta(heads: int, size: int, key_heads: int, depth: int, *, tiled: bool = False) -> Case:
    state = ScanShape(heads=heads, size=size, key_heads=key_heads, depth=depth).state_layer()

    def build(weights: Weights) -> Compute:
        decay = _decay(weights, heads)
        layer = GatedDelta(decay=decay, key_heads=key_heads, tiled=tiled, state=state)
        return lambda ops, *inputs: [ops.gated_delta(*inputs, layer=layer)]

    widths = key_heads * depth, key_heads * depth, heads * size, heads, heads
    return Case(build=build, widths=widths, layers=(state,), length=_SCAN_LENGTH)


def routing(experts: int, plain: Routing, *, biased: bool = False, scaled: bool = False) -> Case:
    def build(weights: Weights) -> Compute:
        settings = replace(
            plain,
            selection_bias=weights.vector(experts, -1.2, -0.8) if biased else None,
            expert_scales=weights.vector(experts) if scaled else None,
        )

        def compute(ops: Ops, logits: Act) -> Sequence[Act]:
            routes, chosen = ops.route(logits, settings), settings.chosen
            return [ops.columns(routes, first, chosen) for first in (0, chosen)]

        return compute

    return Case(build=build, widths=(experts,), length=_LENGTH)


def experts(
    kind: str,
    form: Literal["separate", "fused", "ungated"],
    activation: Activation | ClampedSwiglu,
    shape: tuple[int, int, int],
    chosen: int,
    length: int,
    *,
    bias: bool = False,
) -> Case:
    count, hidden, inner = shape

    def build(weights: Weights) -> Compute:
        def matrices(outputs: int, inputs: int) -> list[Matrix]:
            return [weights.matrix(kind, outputs, inputs, bias=bias) for _ in range(count)]

        layer = ExpertWeights(
            activation=activation,
            gate=matrices(inner, hidden) if form == "separate" else (),
            up=matrices(2 * inner if form == "fused" else inner, hidden),
            down=matrices(hidden, inner),
        )
        router = Routing(chosen=chosen, renormalize=True)
        return lambda ops, x, logits: [ops.experts(x, ops.route(logits, router), layer)]

    # What the first matmul gives is rounded for the second.
    tolerance = 1e-4 if kind == "float32" else 2e-2
    return Case(
        build=build, widths=(hidden, count), length=length, tolerance=tolerance, coarse=True
    )
