"""Chooses the back end, and shares a GPU's memory between weights, a step and the cache.

Importing this module does not import torch.
"""

import ctypes
import importlib.util
import logging
import math
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, TypeGuard

from instep_core.config import Device, EngineConfig
from instep_core.errors import ConfigError, DeviceFullError
from instep_workers.fingerprint import source_digest

if TYPE_CHECKING:
    from instep_kernels.gpu.backend import GpuBackend
    from instep_kernels.ops import Backend
    from instep_workers.kv_cache.layout import CacheLayout
    from instep_workers.kv_cache.profile_run import ProfileRun
    from instep_workers.layers.decoder import Vision
    from instep_workers.loading.load import LoadedModel

_log = logging.getLogger(__name__)
_GIB = 2**30
# Advice about what would fit leaves this share of a card to a step and a cache.
_WORKING_SHARE = 0.1
_MAX_GROWTH = 1.1


def _obstacle() -> str | None:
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
    # Torch counts cards without starting CUDA, so also those that it could not use.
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
    if _obstacle():
        return 0
    import torch

    return torch.cuda.device_count()


def resolve_device(device: Device) -> Literal["cpu", "cuda"]:
    """Takes no memory on any GPU."""
    if device == "cpu":
        return "cpu"
    if (obstacle := _obstacle()) is None:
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
    try:
        from instep_kernels.cpu.backend import CpuBackend
    except ImportError as error:
        raise ConfigError(
            f"The kernels for the CPU are not built ({error}). Run `pip install .` in the "
            "checkout, or use --device cuda on a machine with a GPU."
        ) from error
    return CpuBackend(threads)


def on_gpu(backend: "Backend") -> "TypeGuard[GpuBackend]":
    return backend.kind.startswith("cuda")


def identity(backend: "Backend", loaded: "LoadedModel") -> object:
    """The device's part of the engine id, once the model has run a step."""
    if not on_gpu(backend):
        return backend.kind
    attention = backend.attention.settle(loaded.cache_layers, images=bool(loaded.model.vision))
    # No golden bits guard a GPU's arithmetic, so any edit of its kernels counts as a change.
    kernels = source_digest("instep_kernels.gpu")
    return {"kind": backend.kind, "attention": attention, "kernels": kernels}


def fit_layout(backend: "Backend", layout: "CacheLayout") -> "CacheLayout":
    """Makes pages a whole number of each layer's shares, if some attention needs that."""
    if not (on_gpu(backend) and backend.attention.needs_even_strides):
        return layout
    from instep_kernels.cache_layers import KvLayer

    shares = {layer: layer.page_bytes(layout.kv_dtype) for layer in layout.kv_places}
    used = max((layout.kv_places[layer].offset + shares[layer] for layer in shares), default=1)
    unit = math.lcm(*(size for layer, size in shares.items() if isinstance(layer, KvLayer)), 64)
    even = -(-used // unit) * unit
    return replace(layout, page_bytes=even) if even <= layout.page_bytes * _MAX_GROWTH else layout


def _free_share(backend: "GpuBackend", config: EngineConfig) -> int:
    """What is left of the share of the card that `--gpu-memory-fraction` allows."""
    free, total = backend.card.memory()
    return free - total + int(total * config.gpu_memory_fraction)


def check_fits_card(
    backend: "GpuBackend", config: EngineConfig, weight_bytes: Callable[[EngineConfig], float]
) -> None:
    """`weight_bytes` tells what one rank's weights take with some settings."""
    from instep_workers.hardware import host

    needed, room = weight_bytes(config), max(_free_share(backend, config), 0)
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
        f"The weights of {config.model} need {_gib(needed)} on each GPU, but {_gib(room)} of the "
        f"{backend.card.name} are free within --gpu-memory-fraction "
        f"{config.gpu_memory_fraction:g}: {advice}."
    )


def cache_room(
    backend: "Backend",
    config: EngineConfig,
    rehearsals: Sequence["ProfileRun"],
    vision: "Vision | None",
) -> int | None:
    """The bytes that caches may take on a GPU, after the largest steps. None on other devices."""
    if not on_gpu(backend):
        return None
    from instep_workers.kv_cache.memory_profile import image_bytes, step_bytes

    advice = "Lower --step-tokens, raise --gpu-memory-fraction, or use --quantize or more GPUs."
    try:
        step = sum(step_bytes(backend, each, config.max_running) for each in rehearsals)
        step += image_bytes(backend, vision) if vision else 0
    except DeviceFullError as error:
        raise ConfigError(
            f"The {backend.card.name} has no room for a step of {config.largest_step} tokens "
            f"beside the weights of {config.model}. {advice}"
        ) from error
    free = _free_share(backend, config)
    if free <= step:
        raise ConfigError(
            f"A step of {config.model} needs {_gib(step)}, and its weights leave only "
            f"{_gib(max(free, 0))} of the {backend.card.name} for that and the cache. {advice}"
        )
    _log.info("Steps take up to %s, which leaves %s for the cache", _gib(step), _gib(free - step))
    return free - step


def _gib(size: float) -> str:
    return f"{round(size / _GIB, 2):g} GiB"
