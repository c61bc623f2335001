"""The state of a Mamba2 or Gated DeltaNet layer, and how a GPU's chunked scan arranges it.

A CPU keeps each head's matrix in float32. A GPU keeps it as of the last chunk boundary, in 24 bits
a value, and the inputs of the open chunk in the quarter that this frees.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from instep_kernels.cache_layers import CacheArray, Share, StateLayer

CHUNK_TOKENS = 16


class SlotOffsets(NamedTuple):
    """In units of four bytes. The matrices' high 16 bits come first, as [head, column, depth]."""

    low_bytes: int
    keys: int
    """This and the next three have a row for each position in the open chunk."""
    values: int
    dt: int
    beta: int
    end: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ScanShape:
    """One rank's share of a layer. For Mamba2, x are the values, B the keys and C the queries."""

    heads: int
    size: int
    """Of one head's values."""
    key_heads: int
    depth: int
    """Of one head's keys."""

    @property
    def offsets(self) -> SlotOffsets:
        matrices = self.heads * self.size * self.depth
        widths = self.key_heads * self.depth, self.heads * self.size, self.heads, self.heads
        parts = 2 * matrices, matrices, *(4 * (CHUNK_TOKENS - 1) * width for width in widths)
        # Each part starts on a whole vector.
        return SlotOffsets(*accumulate(4 * -(-part // 16) for part in parts))

    def state_layer(self, heads: Share | None = None, key_heads: Share | None = None) -> StateLayer:
        """The shares say which of the whole model's heads these are."""
        heads, key_heads = heads or Share.all(self.heads), key_heads or Share.all(self.key_heads)
        matrix, offsets, rows = self.size * self.depth, self.offsets, CHUNK_TOKENS - 1
        return StateLayer(
            self.heads * matrix,
            spare=max(offsets.end - self.heads * matrix, 0),
            arrays=[CacheArray(0, 1, 4 * matrix, heads)],
            chunked_arrays=[
                CacheArray(0, 1, 2 * matrix, heads),
                CacheArray(4 * offsets.low_bytes, 1, matrix, heads),
                CacheArray(4 * offsets.keys, rows, 4 * self.depth, key_heads, open_chunk=True),
                CacheArray(4 * offsets.values, rows, 4 * self.size, heads, open_chunk=True),
                CacheArray(4 * offsets.dt, rows, 4, heads, open_chunk=True),
                CacheArray(4 * offsets.beta, rows, 4, heads, open_chunk=True),
            ],
        )
