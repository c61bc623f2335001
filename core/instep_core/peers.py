"""How one worker asks another for KV blocks."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from instep_core.kv_messages import BlockOffer, BlockQuery

BlockData: TypeAlias = NDArray[np.uint8]
"""A block's bytes, in one dimension. Ray passes an array without copying it."""


class Peers(Protocol):
    """Calls `Worker.offer_blocks` and `Worker.read_blocks` on the worker at an address.

    Several threads call at once. Each call blocks, and raises any exception if it fails or takes
    more than `timeout` seconds.
    """

    def offer_blocks(self, address: str, query: BlockQuery, timeout: float) -> BlockOffer: ...

    def read_blocks(
        self, address: str, keys: Sequence[bytes], timeout: float
    ) -> Sequence[BlockData | None]: ...
