"""Compiles a GPU's programs for their real caches, and captures their common graphs."""

from collections.abc import Sequence

from instep_core.errors import ConfigError, DeviceFullError
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.ops import Forward, Program
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.kv_cache.storage import pages_for
from instep_workers.parallel.lockstep import GpuLockstep


def compile_with_graphs(
    backend: GpuBackend,
    profile_runs: Sequence[ProfileRun],
    max_context: int,
    lockstep: GpuLockstep | None,
    forward: Forward,
    memory: CacheMemory,
) -> Program:
    """`forward` is that of a profile run, and `memory` holds nothing yet.

    A graph holds its cache's address, so those of the profile run cannot be kept.
    """
    run = next(run for run in profile_runs if run.forward == forward)
    program = backend.compile(forward, memory)
    try:
        watched = lockstep.watch(program, run) if lockstep else program
        program.capture_common(
            run.batch(1, 1), rows=run.rows, outputs=run.outputs, pages=pages_for(max_context)
        )
    except DeviceFullError as error:
        raise ConfigError(
            f"The {backend.gpu.name} has no room for a step beside the cache. "
            "Lower --gpu-memory-fraction or --cache-tokens."
        ) from error
    return watched
