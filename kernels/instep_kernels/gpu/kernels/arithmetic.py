"""Rounding, sums and functions that kernels share.

Triton's interpreter truncates to bfloat16, cannot multiply it and runs no assembly, so it gets its
own code here, and nowhere else.
"""

import triton
import triton.language as tl

from instep_kernels.gpu.kernels import launch

_INTERPRETED = tl.constexpr(launch.INTERPRETED)
_UNITS = tl.constexpr(2.0**46)


@triton.jit
def clamped(x, low, high):
    """NaN stays NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """From float32 to the nearest value. Float16 saturates."""
    if DTYPE.is_fp16():
        result = clamped(x, -65504.0, 65504.0).to(tl.float16)
    elif _INTERPRETED and DTYPE.is_bf16():
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        result = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def widen(x):
    if _INTERPRETED and x.dtype == tl.bfloat16:
        result = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def upper_half(words):
    """Hidden from the compiler, which would repeat the shift for a mask that follows."""
    if _INTERPRETED:
        result = (words >> 16) & 0xFFFF
    else:
        result = tl.inline_asm_elementwise(
            "shr.u32 $0, $1, 16;", "=r,r", [words], tl.int32, True, 1
        )
    return result


@triton.jit
def pick_bytes(low, high, picks):
    """Four of the eight bytes of two words, which the lowest four nibbles of `picks` number."""
    if _INTERPRETED:
        result = 0 * picks
        for place in tl.static_range(4):
            pick = picks >> 4 * place & 7
            result |= (tl.where(pick < 4, low, high) >> pick % 4 * 8 & 255) << 8 * place
    else:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, picks], tl.int32, True, 1
        )
    return result


@triton.jit
def dot(a, b, sums):
    """`sums + a @ b`: on tensor cores for 16 bits, and at full precision for float32."""
    if _INTERPRETED:
        # The host's BLAS picks an order of adding by the tile's shape, which float64 hides.
        wide = tl.dot(widen(a).to(tl.float64), widen(b).to(tl.float64), out_dtype=tl.float64)
        result = sums + wide.to(tl.float32)
    elif a.dtype == tl.float32:
        result = tl.dot(a, b, sums, input_precision="ieee")
    else:
        result = tl.dot(a, b, sums)
    return result


@triton.jit
def unordered_sum(x):
    """Along the last axis, of up to 2**16 values. NaN unless all are finite.

    The order of a float sum follows from how the compiler spreads a tile over threads, which
    differs between the fused forms of a kernel. Integers add up alike in any order.
    """
    peak = tl.max(tl.where(x == x, tl.abs(x), float("inf")), -1, keep_dims=True)
    peak = tl.maximum(peak, 1e-20)
    units = tl.sum((x * (_UNITS / peak)).to(tl.int64), -1, keep_dims=True)
    return units.to(tl.float32) * (peak * (1 / _UNITS)) + (peak - peak)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # The quotient gives back what rounding took from a small value.
    tail = tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
    return tl.where(x > 0, x, 0.0) + tail


@triton.jit
def _tanh(x):
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 0.03, series, 1 - 2 / (1 + tl.exp(2 * x)))


@triton.jit
def activated(x, KIND: tl.constexpr):
    if KIND == "silu":
        result = x * sigmoid(x)
    elif KIND == "gelu_tanh":
        result = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "gelu":
        result = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    elif KIND == "relu2":
        result = tl.where(x < 0, 0.0, x * x)
    elif KIND == "sigmoid":
        result = sigmoid(x)
    elif KIND == "tanh":
        result = _tanh(x)
    else:
        tl.static_assert(KIND == "identity")
        result = x
    return result
