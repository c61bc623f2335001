"""Describes this machine, and measures its limits.

Usage: python -m benchmarks.machine
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

_COMPILE = ("-std=c++20", "-O2", "-pthread")
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


@dataclass(frozen=True, slots=True, kw_only=True)
class Machine:
    processor: str
    threads: int
    bytes_per_second: float | None
    """Read from memory. Like the operations, None if it could not be measured."""
    operations_per_second: float | None

    def __str__(self) -> str:
        text = f"{self.processor}, {self.threads} threads"
        if self.bytes_per_second and self.operations_per_second:
            text += (
                f": reads memory at {self.bytes_per_second / 1e9:.1f} GB/s, and peaks at "
                f"{self.operations_per_second / 1e9:,.0f} G 8-bit operations a second"
            )
        return text


def usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        return min(cores, len(os.sched_getaffinity(0)))
    return cores


def measure_machine(threads: int) -> Machine:
    bandwidth = operations = None
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_name("limits.cpp")
        try:
            compiler = os.environ.get("CXX", "c++")
            subprocess.run([compiler, *_COMPILE, _NATIVE, source, "-o", program], check=True)
            printed = subprocess.check_output([program, str(threads)])
            bandwidth, operations = map(float, printed.split())
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"The machine's limits were not measured: {error}", file=sys.stderr)
    return Machine(
        processor=processor_name(),
        threads=threads,
        bytes_per_second=bandwidth,
        operations_per_second=operations,
    )


def processor_name() -> str:
    facts = Path("/proc/cpuinfo")
    name = facts.exists() and re.search(r"^model name\s*: (.+)$", facts.read_text(), re.MULTILINE)
    return name[1] if name else platform.machine()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(measure_machine(usable_cores()))
