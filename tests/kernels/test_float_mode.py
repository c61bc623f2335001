"""A host program that flushes denormals gets the same bits, and keeps its own setting."""

import numpy as np
import pytest
import torch

from instep_kernels.batch import Batch
from instep_kernels.cpu.backend import CpuBackend, supported_isas

# Subnormal as float16, and with products that are subnormal as float32.
WEIGHT = (torch.arange(1, 65 * 64 + 1).view(65, 64) % 500 * 2.0**-24).half()
INPUT = np.full((1, 64), 1e-36, np.float32)
ONE_ROW = Batch(
    tokens=np.zeros(1, np.int32),
    positions=np.zeros(1, np.int32),
    span_starts=np.array([0, 1], np.int32),
    inputs=(INPUT,),
)


def compute(isa):
    backend = CpuBackend(threads=2, isa=isa)
    weight = backend.matrix(WEIGHT)
    program = backend.compile(lambda ops: [ops.embed(weight), ops.linear(ops.input(0, 64), weight)])
    return [result.numpy().view(np.int32).tolist() for result in program(ONE_ROW)]


@pytest.mark.parametrize("isa", supported_isas())
def test_flushing_denormals_changes_nothing(isa):
    expected = compute(isa)
    assert all(0 < bits < 2**23 for bits in expected[1][0])
    if not torch.set_flush_denormal(True):
        pytest.skip("torch cannot flush denormals on this processor")
    try:
        assert compute(isa) == expected
        assert INPUT[0, 0] * np.float32(1e-4) == 0
    finally:
        torch.set_flush_denormal(False)
