"""Causal convolution. No row waits for another, since no slot is both read and written."""

import triton.language as tl
from torch import Tensor

from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.kernels.arithmetic import activated
from instep_kernels.gpu.kernels.cache import state_share
from instep_kernels.gpu.kernels.launch import kernel
from instep_kernels.gpu.kernels.pointwise import launch_over, own_tile
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.mixer_ops import Convolution


@kernel
def convolve_rows(
    out, x, x_stride, taps, bias, states, slot_stride,
    row_spans, span_starts, state_reads, state_writes, rows,
    TAPS: tl.constexpr, ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    span = tl.load(row_spans + row, row < rows, -1)
    real &= span >= 0
    first = tl.load(span_starts + span, span >= 0, 0)
    read = tl.load(state_reads + span, span >= 0, -1).to(tl.int64)
    write = tl.load(state_writes + row, span >= 0, -1).to(tl.int64)
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for tap in tl.static_range(TAPS):
        source = row - (TAPS - 1 - tap)
        fresh = source >= first
        kept = states + read * slot_stride + (source - first + TAPS - 1) * WIDTH + column
        values = tl.where(
            fresh,
            tl.load(x + source * x_stride + column, real & fresh, 0.0),
            tl.load(kept, real & (source < first) & (read >= 0), 0.0),
        )
        total += values * tl.load(taps + tap * WIDTH + column, column < WIDTH, 0.0)
        if tap > 0:
            saved = states + write * slot_stride + (tap - 1) * WIDTH + column
            tl.store(saved, values, real & (write >= 0))
    if bias is not None:
        total += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, activated(total, ACTIVATION), real)


def convolve(step: DeviceStep, cache: CacheMemory, x: Tensor, layer: Convolution) -> Tensor:
    width = x.shape[1]
    states, out = state_share(cache, layer.state, len(layer.taps) - width), x.new_empty(x.shape)
    if len(layer.taps) % width:
        raise ValueError(f"{len(layer.taps)} taps do not fit {width} channels.")
    launch_over(
        convolve_rows,
        *x.shape,
        *(out, x, x.stride(0), layer.taps, layer.bias, states, states.stride(0)),
        *(step.row_spans, step.span_starts, step.state_reads, step.state_writes),
        TAPS=len(layer.taps) // width,
        ACTIVATION="silu" if layer.silu else "identity",
    )
    return out
