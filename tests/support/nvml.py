"""Puts nvml.c in the place of NVIDIA's libraries."""

import ctypes
import subprocess
from pathlib import Path

import pynvml

from instep_workers.hardware import devices, gpu_monitor, nvml

FIRST, SECOND, MIG = (
    f"{kind}-" + "-".join(digit * count for count in (8, 4, 4, 4, 12))
    for kind, digit in (("GPU", "1"), ("GPU", "2"), ("MIG", "3"))
)
UNSUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, LOST = 3, 4, 9, 15


def compile_stand_in(folder):
    library, source = folder / "nvml.so", Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


class StandIn:
    """`patch` is setattr, or a monkeypatch's. Workers on CPUs then watch CUDA device `ordinal`."""

    def __init__(self, library, ordinal=1, patch=setattr):
        self._library = ctypes.CDLL(str(library))
        patch(pynvml, "nvmlLib", self._library)
        patch(pynvml, "_nvmlGetFunctionPointer_cache", {})
        patch(nvml, "_CUDA_DRIVER", str(library))
        patch(gpu_monitor, "READ_SECONDS", 0.05)
        patch(devices, "cuda_ordinal", lambda backend: ordinal)

    def __getitem__(self, name):
        return ctypes.c_ulonglong.in_dll(self._library, name).value

    def set(self, **variables):
        for name, value in variables.items():
            ctypes.c_ulonglong.in_dll(self._library, name).value = value


def watched_backend(library, ordinal):
    """For a rank in a process that other tests share: only this back end has a GPU."""
    from instep_kernels.cpu.backend import CpuBackend

    backend = CpuBackend(1)
    StandIn(library)
    devices.cuda_ordinal = lambda asked: ordinal if asked is backend else None
    return backend


def stand_in_environment(folder):
    """Under it, every Python process that starts has the stand-in."""
    library = str(compile_stand_in(folder))
    script = f"import runpy\nrunpy.run_path({__file__!r})['StandIn']({library!r})\n"
    (folder / "sitecustomize.py").write_text(script)
    return {"PYTHONPATH": str(folder)}
