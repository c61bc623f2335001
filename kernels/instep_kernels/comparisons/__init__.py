"""Compares any back end's ops with the reference, and with themselves in other batches."""

from instep_kernels.comparisons.case import Case
from instep_kernels.comparisons.catalogue import CASES, LARGE_CASES
from instep_kernels.comparisons.runner import Comparison, compare

__all__ = ["CASES", "LARGE_CASES", "Case", "Comparison", "compare"]
