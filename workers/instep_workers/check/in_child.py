"""What the check's child processes are asked to do. Only they import torch for it."""

import gc
import logging
import os
import platform
from dataclasses import dataclass
from typing import TYPE_CHECKING

from instep_core.config import Device, EngineConfig, Numerics
from instep_workers.check.case import GIB, Needs, SkipError
from instep_workers.hardware import devices

if TYPE_CHECKING:
    from instep_kernels.ops import Backend


@dataclass(frozen=True, slots=True)
class Survey:
    """The machine, and the cases that there are for it."""

    machine: dict[str, object]
    gpu_bytes: int
    """Free on the first GPU, or zero."""
    cases: dict[str, Needs]


def survey(device: Device) -> Survey:
    backend = _open(device, "exact", 1)
    import torch

    from instep_workers.check.catalogue import cases_for

    machine: dict[str, object] = {
        "device": backend.name,
        "kind": backend.kind,
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    free = 0
    if devices.on_gpu(backend):
        free = backend.gpu.memory()[0]
        machine |= {"cuda": torch.version.cuda, "gpus": devices.gpu_count(), "free_bytes": free}
    cases = cases_for(gpu=device == "cuda")
    return Survey(machine, free, {name: case.needs for name, case in cases.items()})


def run_case(device: Device, threads: int, name: str) -> str:
    _be_quiet()
    import torch

    from instep_workers.check.catalogue import cases_for

    case = cases_for(gpu=device == "cuda")[name]
    # On a CPU, torch's idle threads would spin on the cores of our own.
    torch.set_num_threads(threads if device == "cuda" or case.needs.alone else 1)
    backend = _open(device, case.numerics, threads)
    if not devices.on_gpu(backend):
        return case.run(backend)
    if (needed := case.needs.gpu_bytes) > (free := backend.gpu.memory()[0]):
        raise SkipError(
            f"it needs {needed / GIB:.0f} GiB of the GPU, and {free / GIB:.1f} are free"
        )
    with backend.gpu.working():
        seen = case.run(backend)
        gc.collect()  # An engine has cycles, and other processes are waiting for its memory.
        backend.gpu.release()
    return seen


def _open(device: Device, numerics: Numerics, threads: int) -> "Backend":
    _be_quiet()
    return devices.open_backend(EngineConfig(model="", device=device, numerics=numerics), threads)


def _be_quiet() -> None:
    # Dozens of models are saved and loaded. This is read when tqdm is first imported.
    os.environ["TQDM_DISABLE"] = "1"
    # Its advice about a random head's layers would only alarm.
    logging.getLogger("instep_workers.speculation.heads").setLevel(logging.ERROR)
