"""Compares any back end's ops with the reference, and with themselves in other batches."""

from instep_kernels.comparisons.case import Case
from instep_kernels.comparisons.catalogue import CASES, CPU_CASES, FAR_CASES, LARGE_CASES
from instep_kernels.comparisons.runner import (
    Comparison,
    compare,
    equal_far_away,
    unequal_step_sizes,
)

__all__ = [
    "CASES",
    "CPU_CASES",
    "FAR_CASES",
    "LARGE_CASES",
    "Case",
    "Comparison",
    "compare",
    "equal_far_away",
    "unequal_step_sizes",
]
