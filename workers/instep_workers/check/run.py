"""The order of the checks. Importing this module does not import torch."""

import gc
import logging
import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from instep_core.config import Device, EngineConfig
from instep_workers.check.report import CheckReport
from instep_workers.hardware import devices, host

if TYPE_CHECKING:
    from instep_kernels.ops import Backend

Part = Literal["kernels", "exactness", "speed"]


def run_check(device: Device, only: Part | None = None) -> bool:
    """Whether every check passed."""
    # Dozens of models are saved and loaded. This is read when tqdm is first imported.
    os.environ["TQDM_DISABLE"] = "1"
    # Its advice about a random head's layers would only alarm.
    logging.getLogger("instep_workers.speculation.heads").setLevel(logging.ERROR)
    config, threads = EngineConfig(model="", device=device), host.usable_cores()
    backend, report = devices.open_backend(config, threads), CheckReport()
    fast = None
    if devices.on_gpu(backend):
        fast = devices.open_backend(replace(config, numerics="fast"), threads)
    print(f"Checking {backend.name}", flush=True)
    if only in (None, "kernels"):
        _check_kernels(backend, fast, report)
    if only in (None, "exactness"):
        _check_exactness(backend, report)
    if only in (None, "speed"):
        from instep_workers.check.speed import measure_speed

        report.heading("Speed: the shape of Llama 3.1 8B, in bfloat16")
        report.check("exact numerics", partial(measure_speed, backend))
        if fast:
            gc.collect()  # An engine has cycles, and its weights may fill the GPU.
            report.check("fast numerics", partial(measure_speed, fast))
    return report.conclude()


def _check_kernels(backend: "Backend", fast: "Backend | None", report: CheckReport) -> None:
    from instep_workers.check.kernels import check_fast_kernels, check_kernels

    check_kernels(backend, report)
    if fast:
        check_fast_kernels(fast, report)
    if devices.on_gpu(backend):
        from instep_workers.check.packages import check_packages

        check_packages(backend.gpu, report)


def _check_exactness(backend: "Backend", report: CheckReport) -> None:
    from instep_workers.check.exactness import check_exactness

    check_exactness(backend, report)
    if devices.on_gpu(backend):
        from instep_workers.check.packages import check_graphs

        report.check("CUDA graphs", partial(check_graphs, backend.gpu))
