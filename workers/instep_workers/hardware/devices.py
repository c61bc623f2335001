"""Chooses the back end, and checks that a model's weights fit its GPU.

Importing this module does not import torch.
"""

import ctypes
import importlib.util
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, TypeGuard

from instep_core.config import Device, EngineConfig
from instep_core.errors import ConfigError
from instep_workers.hardware import host

if TYPE_CHECKING:
    from instep_kernels.gpu.backend import GpuBackend
    from instep_kernels.ops import Backend

_log = logging.getLogger(__name__)
_GIB = 2**30
# Advice about what would fit leaves this share of a GPU to a step and a cache.
_WORKING_SHARE = 0.1


def gpu_obstacle() -> str | None:
    """Why no GPU can be used, if none can."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver"
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.device_count():
        return "no GPU is visible to this process"
    # Torch counts GPUs without starting CUDA, so also those that it could not use.
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.pointer(version))
    if 0 < (newest := version.value // 1000) < int(torch.version.cuda.partition(".")[0]):
        return (
            f"torch needs a driver for CUDA {torch.version.cuda}, and this one ends at CUDA "
            f"{newest} (update the driver, or install a torch built for that)"
        )
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install 'instep[gpu]')"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler (install gcc, or set CC)"
    return None


def gpu_count() -> int:
    if gpu_obstacle():
        return 0
    import torch

    return torch.cuda.device_count()


def resolve_device(device: Device) -> Literal["cpu", "cuda"]:
    """Takes no memory on any GPU."""
    if device == "cpu":
        return "cpu"
    if (obstacle := gpu_obstacle()) is None:
        return "cuda"
    if device == "cuda":
        raise ConfigError(f"--device cuda needs an NVIDIA GPU, but {obstacle}. Use --device cpu.")
    _log.info("Running on the CPU, since %s", obstacle)
    return "cpu"


def open_backend(config: EngineConfig, threads: int) -> "Backend":
    # Each is imported late, so that it works where the other is not installed or built.
    if resolve_device(config.device) == "cuda":
        import torch

        from instep_kernels.gpu.backend import GpuBackend

        return GpuBackend(
            torch.device("cuda", torch.cuda.current_device()),
            numerics=config.numerics,
            attention=config.attention,
        )
    if config.attention != "auto":
        raise ConfigError(
            f"--attention {config.attention} needs a GPU, and this worker runs on the CPU. "
            "Leave it out, or use --device cuda."
        )
    return open_cpu(threads, "use --device cuda on a machine with a GPU", not config.no_matrix_unit)


def open_cpu(threads: int, alternative: str, matrix_unit: bool = True) -> "Backend":
    """`alternative` is the advice where its kernels are not built."""
    try:
        from instep_kernels.cpu.backend import CpuBackend
    except ImportError as error:
        raise ConfigError(
            f"The kernels for the CPU are not built ({error}). Run `pip install .` in the "
            f"checkout, or {alternative}."
        ) from error
    return CpuBackend(threads, matrix_unit=matrix_unit)


def on_gpu(backend: "Backend") -> "TypeGuard[GpuBackend]":
    return backend.kind.startswith("cuda")


def cuda_ordinal(backend: "Backend") -> int | None:
    """CUDA's number for the back end's GPU. None on a CPU, and under Triton's interpreter."""
    if on_gpu(backend) and backend.gpu.device.type == "cuda":
        return backend.gpu.device.index
    return None


def free_gpu_bytes(backend: "GpuBackend", config: EngineConfig) -> int:
    """What is left of the share of the GPU that `--gpu-memory-fraction` allows."""
    free, total = backend.gpu.memory()
    return free - total + int(total * config.gpu_memory_fraction)


def check_fits_gpu(
    backend: "GpuBackend", config: EngineConfig, weight_bytes: Callable[[EngineConfig], float]
) -> None:
    """`weight_bytes` tells what one rank's weights take with some settings."""
    needed, room = weight_bytes(config), max(free_gpu_bytes(backend, config), 0)
    if needed <= room:
        return

    def fits(settings: EngineConfig) -> bool:
        try:
            return weight_bytes(settings) <= room * (1 - _WORKING_SHARE)
        except ConfigError:  # The model cannot be cut that way.
            return False

    wider = (size for size in (2, 4, 8) if size > config.tensor_parallel)
    ranks = next((size for size in wider if fits(replace(config, tensor_parallel=size))), None)
    whole = replace(config, tensor_parallel=1, pipeline_parallel=1)
    options = {
        "--quantize q8_0": fits(replace(config, quantize="q8_0")),
        f"--tensor-parallel {ranks or 'up to 8'}": ranks is not None,
        "--device cpu": weight_bytes(whole) <= host.free_memory() * (1 - _WORKING_SHARE),
    }
    advice = ", ".join(f"{flag} would{'' if ok else ' not'} fit" for flag, ok in options.items())
    raise ConfigError(
        f"The weights of {config.model} need {gib(needed)} on each GPU, but {gib(room)} of the "
        f"{backend.gpu.name} are free within --gpu-memory-fraction "
        f"{config.gpu_memory_fraction:g}: {advice}."
    )


def gib(size: float) -> str:
    return f"{round(size / _GIB, 2):g} GiB"
