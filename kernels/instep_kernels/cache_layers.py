"""What a layer keeps between steps, and where in memory it keeps it.

A model declares layers and hands them to ops. Only the back end learns where they were placed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

PAGE_TOKENS = 16

Q8_0 = torch.int8
"""As a cache's type: 8-bit codes, with a float16 scale for each block of a token's head."""
Q8_BLOCK = 32
Q8_LARGEST = 127 * 512.0
"""Larger values saturate, so that a code times its scale is always a finite float16."""

INT16 = torch.int16
"""As a cache's type: 16-bit codes, with a bfloat16 scale for a token's head. No GPU reads it."""
INT16_LENGTH = 32000.0
"""Of a head's codes as a vector, so that a dot product of two fits 32 bits."""
INT16_LARGEST = 1e12
"""Larger values saturate, so that their squares are finite."""


@dataclass(frozen=True, slots=True)
class Share:
    """Which of a layer's `count` heads or channels one tensor-parallel rank holds."""

    count: int
    own: Sequence[range]

    @classmethod
    def all(cls, count: int) -> "Share":
        return cls(count, [range(count)])

    @property
    def held(self) -> int:
        return sum(map(len, self.own))


@dataclass(frozen=True, slots=True)
class CacheArray:
    """Cached bytes as [row, head or channel, byte], of which a rank holds its share's columns."""

    offset: int
    rows: int
    unit_bytes: int
    share: Share
    open_chunk: bool = False
    """Whether its rows are an open chunk's positions, of which only those so far are written."""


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
    latent: int = 0
    """In a latent (MLA) cache, how many of a key's first dimensions are also its value."""
    share: Share | None = None
    """Of the whole model's heads. None if every rank holds them all."""

    def __post_init__(self) -> None:
        fits = self.heads == 1 and 0 < self.latent < self.head_size
        if self.latent and (not fits or self.latent % Q8_BLOCK):
            raise ValueError(
                f"Cannot cache a latent of {self.latent} in {self.heads} heads of "
                f"{self.head_size}; expected a multiple of {Q8_BLOCK} in one wider head."
            )

    @property
    def sides(self) -> int:
        """How many vectors a head stores for a token: a key and a value, or one that is both."""
        return 1 if self.latent else 2

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def padded_size(self) -> int:
        """Heads are padded to whole vectors."""
        return -(-self.head_size // 16) * 16

    def scales(self, dtype: torch.dtype) -> int:
        """How many two-byte scales one head's key or value has."""
        return {Q8_0: -(-self.head_size // Q8_BLOCK), INT16: 1}.get(dtype, 0)

    def head_bytes(self, dtype: torch.dtype) -> int:
        vector = self.padded_size * dtype.itemsize + 2 * self.scales(dtype)
        return self.sides * PAGE_TOKENS * vector

    def page_bytes(self, dtype: torch.dtype) -> int:
        return self.heads * self.head_bytes(dtype)


@dataclass(frozen=True, slots=True, eq=False)
class RowLayer:
    """A paged cache of hidden states, a row for each position, for draft heads.

    It is float32 in a float32 cache, and otherwise bfloat16, since hidden states overflow float16.
    """

    width: int

    @staticmethod
    def element(dtype: torch.dtype) -> torch.dtype:
        """Its type in a cache of `dtype`."""
        return torch.float32 if dtype == torch.float32 else torch.bfloat16

    def page_bytes(self, dtype: torch.dtype) -> int:
        # An even width ends on a cache line.
        return PAGE_TOKENS * (self.width + self.width % 2) * self.element(dtype).itemsize


@dataclass(frozen=True, slots=True, eq=False)
class StateLayer:
    """Recurrent state: a fixed number of float32 values for each sequence."""

    size: int
    spare: int = 0
    """Room for more values after those, where a small layer's open chunk needs it on a GPU."""
    arrays: Sequence[CacheArray] = ()
    """How the values divide among ranks. Empty if every rank holds them all."""
    chunked_arrays: Sequence[CacheArray] = ()
    """The same for a GPU, where it arranges them otherwise."""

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
    """float32, float16, `INT16` or `Q8_0`."""
    kv_places: Mapping[PagedLayer, KvPlace]
    states: torch.Tensor
    """uint8, one row for each recurrent slot."""
    state_offsets: Mapping[StateLayer, int]
    """Bytes from the start of a slot."""


def kv_share(cache: CacheMemory, layer: KvLayer) -> torch.Tensor:
    """A layer's floats or codes as [page, token, side, head, padded dimension].

    This is how a GPU and the reference arrange them. Floats lie in that order. With codes each
    head has bytes of its own: its codes as [token][side][dimension], then their scales alike.
    """
    if not cache.kv_dtype.is_floating_point:
        codes = _heads(cache, layer)[..., : _code_bytes(cache, layer)]
        return _by_token(codes.view(cache.kv_dtype), layer)
    floats = _heads(cache, layer).flatten(1).view(cache.kv_dtype)
    return torch.unflatten(floats, 1, (PAGE_TOKENS, layer.sides, layer.heads, -1))


def kv_scales(cache: CacheMemory, layer: KvLayer) -> torch.Tensor | None:
    """The scales of `kv_share`'s codes as [page, token, side, head, block]. None for floats."""
    if cache.kv_dtype.is_floating_point:
        return None
    dtype = torch.float16 if cache.kv_dtype == Q8_0 else torch.bfloat16
    return _by_token(_heads(cache, layer)[..., _code_bytes(cache, layer) :].view(dtype), layer)


def _heads(cache: CacheMemory, layer: KvLayer) -> torch.Tensor:
    offset = cache.kv_places[layer].offset
    share = cache.pages[:, offset : offset + layer.page_bytes(cache.kv_dtype)]
    return torch.unflatten(share, 1, (layer.heads, -1))


def _code_bytes(cache: CacheMemory, layer: KvLayer) -> int:
    return PAGE_TOKENS * layer.sides * layer.padded_size * cache.kv_dtype.itemsize


def _by_token(heads: torch.Tensor, layer: KvLayer) -> torch.Tensor:
    return torch.unflatten(heads, 2, (PAGE_TOKENS, layer.sides, -1)).movedim(1, 3)


def first_visible(position: int, window: int | None) -> int:
    """The position of the first key that the query at `position` sees."""
    return 0 if window is None else max(0, position - window + 1)
