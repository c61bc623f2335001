"""What this CPU's matrix unit, AMX or i8mm, gains on a matmul alone.

Usage: python -m benchmarks.matrix_unit [--threads 2] [--rounds 20]
"""

import argparse
import timeit
from functools import partial

import numpy as np

from benchmarks.report import table
from instep_kernels.batch import Batch
from instep_kernels.comparisons.case import random_blocks
from instep_kernels.cpu import _native
from instep_kernels.cpu.backend import CpuBackend

_OUTPUTS, _INPUTS = 4096, 2048
_KINDS = ("Q8_0", "Q4_K", "Q6_K")
_ROWS = (16, 64, 128, 512)


def _batch(rows: int, random: np.random.Generator) -> Batch:
    zeros = np.zeros(rows, np.int32)
    x = random.standard_normal((rows, _INPUTS), np.float32)
    starts = np.array([0, rows], np.int32)
    return Batch(tokens=zeros, positions=zeros, span_starts=starts, inputs=(x,))


def measure(name: str, isa: str, kind: str, threads: int, rounds: int) -> list[list[str]]:
    """For each size of step, the best rate without the unit and with it."""
    random = np.random.default_rng(0)
    backend = CpuBackend(threads, isa)
    matrix = backend.matrix(random_blocks(kind, _OUTPUTS, _INPUTS, random))
    program = backend.compile(lambda ops: ops.project(ops.input(0, _INPUTS), matrix))
    lines = []
    for rows in _ROWS:
        step = partial(program, _batch(rows, random))
        rates = []
        for switch in (_native.stop_matrix_unit, partial(_native.start_matrix_unit, name, isa)):
            switch()
            seconds = min(timeit.repeat(step, number=1, repeat=rounds))
            rates.append(2 * rows * _OUTPUTS * _INPUTS / seconds / 1e9)
        without, with_unit = rates
        lines.append(
            [kind, str(rows), f"{without:.0f}", f"{with_unit:.0f}", f"{with_unit / without:.2f}"]
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    if (detected := _native.detect_matrix_unit()) is None:
        raise SystemExit("This CPU has neither AMX nor i8mm.")
    name, isa = detected
    lines = [
        line
        for kind in _KINDS
        for line in measure(name, isa, kind, options.threads, options.rounds)
    ]
    print(table(["Weights", "Rows", f"{isa}, G operations a second", name, "Ratio"], lines))


if __name__ == "__main__":
    main()
