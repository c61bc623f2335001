"""Measures what steps take on a GPU, by running them on a scratch cache.

That also compiles their kernels and chooses their attention before any request waits for it.
"""

import logging
from collections.abc import Sequence

import numpy as np

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError, DeviceFullError
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.padding import GRAPH_ROWS
from instep_kernels.sampling import SampleRequest
from instep_workers.hardware.devices import free_gpu_bytes, gib
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.layers.decoder import Vision
from instep_workers.parallel.lockstep import GpuLockstep

_log = logging.getLogger(__name__)

# With a mask and a bias, logits are copied and every sampling kernel runs.
_COSTLY_REQUEST = SampleRequest(
    alternatives=0, logit_bias=((0, 1.0),), allowed=np.full(1, -1, np.int32)
)


def cache_room(
    backend: GpuBackend,
    config: EngineConfig,
    profile_runs: Sequence[ProfileRun],
    vision: Vision | None,
    lockstep: GpuLockstep | None,
) -> int:
    """The bytes that caches may take on a GPU, after the largest steps and any spare buffer."""
    advice = "Lower --step-tokens, raise --gpu-memory-fraction, or use --quantize or more GPUs."
    try:
        step = sum(
            _step_bytes(backend, each, config.max_running, lockstep if each.on_all_ranks else None)
            for each in profile_runs
        )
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


def _step_bytes(
    backend: GpuBackend, profile_run: ProfileRun, max_running: int, lockstep: GpuLockstep | None
) -> int:
    """The most that one step and the graphs of smaller ones hold at once."""
    if lockstep:
        # Its spare buffer stays allocated, and so is missing from the free memory.
        lockstep.rehearse(profile_run)
    largest = profile_run.rows
    memory = profile_run.scratch_cache(backend)
    # Rising, since a graph cannot use the memory of smaller ones: no order takes more.
    graphs = [
        (rows, 1) if rows <= max_running else (1, rows) for rows in GRAPH_ROWS if rows < largest
    ]

    def run_steps() -> None:
        program = backend.compile(profile_run.forward, memory)
        if lockstep:
            lockstep.capture_together(program)
        for spans, length in [*graphs, (1, largest)]:
            batch = profile_run.batch(spans, length)
            results = program(batch)
            program.capture(batch)
        if results and results[0].numel():
            backend.sample(results[0], [_COSTLY_REQUEST] * len(results[0]))

    return backend.gpu.peak(run_steps)


def _image_bytes(backend: GpuBackend, vision: Vision) -> int:
    """What encoding an image of the usual size holds. Nothing where a CPU stands in for a GPU."""

    def encode() -> None:
        vision.encode(vision.example)

    return backend.gpu.peak(encode) if backend.gpu.capability else 0
