"""Compares any back end's ops with the reference, and with themselves in other batches."""

from instep_kernels.comparisons.case import Case
from instep_kernels.comparisons.catalogue import CASES, LARGE_CASES
from instep_kernels.comparisons.trial import Outcome, compare

__all__ = ["CASES", "LARGE_CASES", "Case", "Outcome", "compare"]
