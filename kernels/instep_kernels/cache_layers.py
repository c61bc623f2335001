"""What a layer keeps between steps, and where in memory it keeps it.

A model declares layers and hands them to ops. Only the back end learns where they were placed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch

PAGE_TOKENS = 16


@dataclass(frozen=True, slots=True, eq=False)
class KvLayer:
    """One attention layer's KV cache: its shape, and which keys a query sees."""

    heads: int
    head_size: int
    window: int | None = None
    """How many keys a query sees, its own included. None sees all."""
    first_key: int = 0
    """No query sees the keys before this position."""
    sees_own: bool = True
    """Whether a query sees the key at its own position. The window counts that key either way."""
    encoder: bool = False
    """Whether it is an image encoder's scratch: one sequence, whose rows all see one another."""

    def page_bytes(self, dtype: torch.dtype) -> int:
        # Heads are padded to whole vectors.
        padded = -(-self.head_size // 16) * 16
        return self.heads * 2 * PAGE_TOKENS * padded * dtype.itemsize


@dataclass(frozen=True, slots=True, eq=False)
class RowLayer:
    """A paged cache of hidden states, a row for each position, for draft heads.

    It is float32 in a float32 cache, and otherwise bfloat16, since hidden states overflow float16.
    """

    width: int

    def page_bytes(self, dtype: torch.dtype) -> int:
        # An even width ends on a cache line.
        return PAGE_TOKENS * (self.width + self.width % 2) * dtype.itemsize


@dataclass(frozen=True, slots=True, eq=False)
class StateLayer:
    """Recurrent state: a fixed number of float32 values for each sequence."""

    size: int
    spare: int = 0
    """Room for more values after those, where a small layer's open chunk needs it on a GPU."""

    @property
    def slot_bytes(self) -> int:
        return 4 * (self.size + self.spare)


PagedLayer: TypeAlias = KvLayer | RowLayer
CacheLayer: TypeAlias = PagedLayer | StateLayer


@dataclass(frozen=True, slots=True)
class KvPlace:
    """Where a paged layer lies in the cache."""

    group: int
    """Whose page table addresses the layer."""
    offset: int
    """Bytes from the start of a page."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheMemory:
    """The allocated KV pages and recurrent slots, and each layer's place in them."""

    pages: torch.Tensor
    """uint8, one row for each page."""
    kv_dtype: torch.dtype
    kv_places: Mapping[PagedLayer, KvPlace]
    states: torch.Tensor
    """uint8, one row for each recurrent slot."""
    state_offsets: Mapping[StateLayer, int]
    """Bytes from the start of a slot."""


def first_visible(position: int, window: int | None) -> int:
    """The position of the first key that the query at `position` sees."""
    return 0 if window is None else max(0, position - window + 1)
