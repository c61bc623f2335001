"""Prints how many bytes loading a model adds to a process: afterwards, and at the peak.

Usage: python -m tests.support.load_memory WARM_UP_MODEL MODEL
"""

import re
import sys
from pathlib import Path

from instep_core.config import EngineConfig
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.loading.load import load_model


def status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    load_model(EngineConfig(model=sys.argv[1]), CpuBackend())
    before = status("VmRSS")
    backend = CpuBackend()
    loaded = load_model(EngineConfig(model=sys.argv[2]), backend)
    print(status("VmRSS") - before, status("VmHWM") - before)
