"""Every kernel against the reference, and against itself in other batches."""

import pytest

from instep_kernels.comparisons import CASES, compare
from instep_kernels.gpu.backend import GpuBackend


@pytest.mark.parametrize("name", CASES)
def test_exact_ops_match_the_reference_and_keep_their_bits(device, name):
    outcome = compare(CASES[name], GpuBackend(device, attention="triton"))
    assert outcome.passed, outcome
