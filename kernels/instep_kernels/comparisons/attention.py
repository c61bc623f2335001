"""Cases for attention over the paged cache."""

from collections.abc import Sequence

import torch

from instep_kernels.cache_layers import INT16, Q8_0, KvLayer
from instep_kernels.comparisons.case import Case, Compute, Weights
from instep_kernels.handles import Act
from instep_kernels.ops import Ops

# In Q8_0, the last bit of a rotated key now and then decides between two codes.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, INT16: 3e-3, Q8_0: 1e-2}


def grouped(
    layer: KvLayer,
    sharing: int,
    length: int,
    dtype: torch.dtype = torch.float16,
    image: range = range(0),
    *,
    sinks: bool = False,
) -> Case:
    size = layer.head_size

    def build(weights: Weights) -> Compute:
        frequencies = weights.vector(size // 4, 0, 1)
        scores = weights.vector(layer.heads * sharing, -2, 8) if sinks else None

        def compute(ops: Ops, queries: Act, keys: Act, values: Act) -> Sequence[Act]:
            angles = ops.rotary_angles(frequencies, 1.0)
            queries = ops.rotate(queries, angles, size)
            ops.store_kv(ops.rotate(keys, angles, size), values, layer)
            return [
                ops.attend(queries, layer, 2 / size**0.5, bidirectional=bool(image), sinks=scores)
            ]

        return compute

    width = layer.heads * size
    return Case(
        build=build,
        widths=(sharing * width, width, width),
        layers=(layer,),
        kv_dtype=dtype,
        length=length,
        tolerance=_TOLERANCES[dtype],
        image=image,
    )


def latent(
    layer: KvLayer, query_heads: int, length: int, dtype: torch.dtype = torch.float16
) -> Case:
    size = layer.head_size

    def compute(ops: Ops, queries: Act, rows: Act) -> Sequence[Act]:
        ops.store_latent(rows, layer)
        return [ops.attend(queries, layer, 2 / size**0.5)]

    return Case(
        build=lambda _: compute,
        widths=(query_heads * size, size),
        layers=(layer,),
        kv_dtype=dtype,
        length=length,
        tolerance=_TOLERANCES[dtype],
    )
