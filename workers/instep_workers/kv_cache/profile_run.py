"""Describes a profile run, which measures the memory of a step before the cache is sized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from instep_kernels.cache_layers import CacheMemory
from instep_kernels.ops import Forward
from instep_workers.kv_cache.layout import CacheLayout


@dataclass(frozen=True, slots=True, kw_only=True)
class ProfileRun:
    """One program, and the largest step that it will be given."""

    forward: Forward
    layout: CacheLayout
    rows: int
    outputs: int
    input_widths: Sequence[int] = ()
    view: Callable[[CacheMemory], CacheMemory] = lambda memory: memory
    """How the program sees a cache of that layout."""
