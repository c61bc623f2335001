"""Measures what steps take on a GPU, by running them on a scratch cache.

That also compiles their kernels and chooses their attention before any request waits for it.
"""

import logging
from collections.abc import Sequence

import numpy as np

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError, DeviceFullError
from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.padding import GRAPH_ROWS
from instep_kernels.sampling import SampleRequest
from instep_workers.hardware.devices import free_gpu_bytes, gib
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.kv_cache.storage import pages_for
from instep_workers.layers.decoder import Vision

_log = logging.getLogger(__name__)

# With a mask and a bias, logits are copied and every sampling kernel runs.
_COSTLY_REQUEST = SampleRequest(logit_bias=((0, 1.0),), allowed=np.full(1, -1, np.int32))


def cache_room(
    backend: GpuBackend,
    config: EngineConfig,
    profile_runs: Sequence[ProfileRun],
    vision: Vision | None,
) -> int:
    """The bytes that caches may take on a GPU, after the largest steps."""
    advice = "Lower --step-tokens, raise --gpu-memory-fraction, or use --quantize or more GPUs."
    try:
        step = sum(_step_bytes(backend, each, config.max_running) for each in profile_runs)
        step += _image_bytes(backend, vision) if vision else 0
    except DeviceFullError as error:
        raise ConfigError(
            f"The {backend.gpu.name} has no room for a step of {config.largest_step} tokens "
            f"beside the weights of {config.model}. {advice}"
        ) from error
    free = free_gpu_bytes(backend, config)
    if free <= step:
        raise ConfigError(
            f"A step of {config.model} needs {gib(step)}, and its weights leave only "
            f"{gib(max(free, 0))} of the {backend.gpu.name} for that and the cache. {advice}"
        )
    _log.info("Steps take up to %s, which leaves %s for the cache", gib(step), gib(free - step))
    return free - step


def _step_bytes(backend: GpuBackend, profile_run: ProfileRun, max_running: int) -> int:
    """The most that one step and the graphs of smaller ones hold at once."""
    layout, largest = profile_run.layout, profile_run.rows
    memory = CacheMemory(
        pages=backend.reserve(max(len(layout.windows), 1) * pages_for(largest), layout.page_bytes),
        kv_dtype=layout.kv_dtype,
        kv_places=layout.kv_places,
        states=backend.reserve(1, layout.slot_bytes),
        state_offsets=layout.state_offsets,
    )
    # Rising, since a graph cannot use the memory of smaller ones: no order takes more.
    graphs = [
        (rows, 1) if rows <= max_running else (1, rows) for rows in GRAPH_ROWS if rows < largest
    ]

    def run_steps() -> None:
        program = backend.compile(profile_run.forward, profile_run.view(memory))
        for spans, length in [*graphs, (1, largest)]:
            batch = _batch(profile_run, spans, length)
            program(batch)
            # A shape is captured when it comes a second time.
            results = program(batch)
        if results and results[0].numel():
            backend.sample(results[0], [_COSTLY_REQUEST] * len(results[0]))

    return backend.gpu.peak(run_steps)


def _image_bytes(backend: GpuBackend, vision: Vision) -> int:
    """What encoding an image of the usual size holds. Nothing where a CPU stands in for a GPU."""

    def encode() -> None:
        vision.encode(vision.example)

    return backend.gpu.peak(encode) if backend.gpu.capability else 0


def _batch(profile_run: ProfileRun, spans: int, length: int) -> Batch:
    """The spans are equal, and so may share their pages and slot."""
    rows, pages, groups = spans * length, pages_for(length), len(profile_run.layout.windows)
    state_writes = np.full(rows, NO_SLOT, np.int32)
    state_writes[length - 1 :: length] = 0
    return Batch(
        tokens=np.zeros(rows, np.int32),
        positions=np.tile(np.arange(length, dtype=np.int32), spans),
        span_starts=np.arange(0, rows + 1, length, dtype=np.int32),
        outputs=np.arange(min(rows, profile_run.outputs), dtype=np.int32),
        pages=np.tile(np.arange(groups * pages, dtype=np.int32), spans),
        page_starts=np.arange(0, spans * groups * pages + 1, pages, dtype=np.int32),
        state_reads=np.full(spans, NO_SLOT, np.int32),
        state_writes=state_writes,
        inputs=tuple(np.zeros((rows, width), np.float32) for width in profile_run.input_widths),
    )
