"""Times our matmul and attention beside torch's, which on a GPU are cuBLAS and SDPA.

Each timing is of a series of calls on different data, which no cache holds, and which hides the
cost of starting a step. Where the engine would replay a graph, both sides do.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import PAGE_TOKENS, CacheMemory, KvLayer, KvPlace
from instep_kernels.comparisons.case import random_blocks
from instep_kernels.gpu.device import Gpu
from instep_kernels.handles import Act, Matrix
from instep_kernels.ops import Backend, Ops
from instep_workers.hardware import devices

_UNTIMED = 3
_TIMED = 10
_QUERY_HEADS, _KV_HEADS, _HEAD_SIZE = 32, 8, 128


def time_copy(backend: Backend, size: int = 2**30) -> str:
    """The bandwidth that the other figures can be set against."""
    gpu = _gpu_of(backend)
    source, destination = torch.zeros(2, size, dtype=torch.uint8, device=gpu.device)
    seconds = _seconds(gpu, partial(destination.copy_, source))
    return f"{2 * size / seconds / 1e9:.0f} GB/s, read and written"


def time_matmuls(
    backend: Backend, width: int = 4096, rows: Sequence[int] = (1, 64, 2048), calls: int = 32
) -> str:
    gpu, random = _gpu_of(backend), np.random.default_rng(0)
    floats = (torch.randn(width, width) / width**0.5).bfloat16()
    theirs = [floats.to(gpu.device, copy=True) for _ in range(calls)]
    ours = {"bfloat16": [backend.matrix(floats.clone()) for _ in range(calls)]}
    for kind in ("Q8_0", "Q4_K"):
        blocks = random_blocks(kind, width, width, random)
        ours[kind] = [backend.matrix(blocks) for _ in range(calls)]

    def forward(matrices: Sequence[Matrix], ops: Ops) -> Sequence[Act]:
        # All read one input, which is rounded once. Taking columns makes each of them run.
        x = ops.scale(ops.input(0, width), 0.5)
        results = [ops.columns(ops.linear(x, matrix), 0, 16) for matrix in matrices]
        return results[-1:]

    def library(x: Tensor) -> None:
        for matrix in theirs:
            linear(x, matrix)

    lines = [f"microseconds for {width} x {width} weights"]
    for count in rows:
        x = torch.randn(count, width, device=gpu.device)
        seconds = {
            kind: _seconds(gpu, partial(backend.compile(partial(forward, each)), _span(x, count)))
            for kind, each in ours.items()
        }
        seconds["cuBLAS"] = _seconds(gpu, _recorded(gpu, partial(library, x.bfloat16())))
        times = ", ".join(f"{kind} {each / calls * 1e6:.1f}" for kind, each in seconds.items())
        rate = 2 * count * width**2 * calls / 1e12
        lines.append(
            f"{count} rows: {times} ({rate / seconds['bfloat16']:.1f} TFLOP/s in bfloat16, "
            f"and {rate / seconds['cuBLAS']:.1f} in cuBLAS)"
        )
    return "\n".join(lines)


def time_attention(
    backend: Backend,
    shapes: Sequence[tuple[int, int]] = ((1, 1024), (1, 32_768), (2048, 2048), (8192, 8192)),
    calls: int = 16,
) -> str:
    """Each shape is of rows and context: one row, or a whole prompt."""
    lines = [f"microseconds for {_QUERY_HEADS}/{_KV_HEADS} heads of {_HEAD_SIZE}"]
    for rows, context in shapes:
        ours = _our_attention(backend, rows, context, calls) / calls
        theirs = _sdpa(_gpu_of(backend), rows, context, calls) / calls
        what = f"one row at {context} tokens" if rows == 1 else f"a prompt of {context}"
        lines.append(f"{what}: ours {ours * 1e6:.1f}, SDPA {theirs * 1e6:.1f}")
    return "\n".join(lines)


def _our_attention(backend: Backend, rows: int, context: int, calls: int) -> float:
    gpu, width = _gpu_of(backend), _QUERY_HEADS * _HEAD_SIZE
    layers = [KvLayer(_KV_HEADS, _HEAD_SIZE) for _ in range(calls)]
    share = layers[0].page_bytes(torch.float16)
    cache = CacheMemory(
        pages=backend.reserve(-(-context // PAGE_TOKENS), calls * share),
        kv_dtype=torch.float16,
        kv_places={layer: KvPlace(0, at * share) for at, layer in enumerate(layers)},
        states=backend.reserve(1, 64),
        state_offsets={},
    )
    cache.pages.view(torch.float16).normal_()

    def forward(ops: Ops) -> Sequence[Act]:
        x = ops.input(0, width)
        for layer in layers:
            x = ops.attend(x, layer, _HEAD_SIZE**-0.5)
        return [x]

    batch = _span(torch.randn(rows, width, device=gpu.device), context)
    return _seconds(gpu, partial(backend.compile(forward, cache), batch))


def _sdpa(gpu: Gpu, rows: int, context: int, calls: int) -> float:
    normal = partial(torch.randn, dtype=torch.float16, device=gpu.device)
    queries = normal(1, _QUERY_HEADS, rows, _HEAD_SIZE)
    caches = normal(calls, 2, 1, _KV_HEADS, context, _HEAD_SIZE)

    def work() -> None:
        x = queries
        for keys, values in caches:
            x = scaled_dot_product_attention(x, keys, values, is_causal=rows > 1, enable_gqa=True)

    return _seconds(gpu, _recorded(gpu, work))


def _span(x: Tensor, context: int) -> Batch:
    """One sequence's last rows."""
    rows, pages = len(x), -(-context // PAGE_TOKENS)
    return Batch(
        tokens=np.zeros(rows, np.int32),
        positions=np.arange(context - rows, context, dtype=np.int32),
        span_starts=np.array([0, rows], np.int32),
        pages=np.arange(pages, dtype=np.int32),
        page_starts=np.array([0, pages], np.int32),
        state_reads=np.array([NO_SLOT], np.int32),
        state_writes=np.array([NO_SLOT] * (rows - 1) + [0], np.int32),
        inputs=(x.numpy() if x.is_cpu else x,),
    )


def _gpu_of(backend: Backend) -> Gpu:
    return backend.gpu if devices.on_gpu(backend) else Gpu()


def _recorded(gpu: Gpu, work: Callable[[], None]) -> Callable[[], None]:
    work()  # A library chooses its kernel and allocates in its first call.
    return gpu.recorder()(work)


def _seconds(gpu: Gpu, work: Callable[[], object]) -> float:
    """Of one call, once it has been compiled and captured."""

    def repeat(times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            work()
        gpu.fetch(torch.zeros(1, device=gpu.device))()
        return (time.perf_counter() - start) / times

    repeat(_UNTIMED)
    return repeat(_TIMED)
