"""Low-rank updates (LoRA) of a model's matrices, of which each row of a step names its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from instep_kernels.handles import Matrix

MAX_ADAPTER_SLOTS = 1024
MAX_RANK = 512


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Site:
    """One use of a matrix, whose result adapters may change."""

    index: int
    """Its place among the sites of its table."""
    matrix: Matrix
    outputs: int
    inputs: int
    first_token: int | None = None
    """For an embedding lookup, whose inputs are tokens: the first that the matrix holds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LowRank:
    """Turns a site's result `y` into `(y + scale * x @ down.T @ up.T) * gains + offsets`."""

    down: Tensor
    """[rank, inputs]"""
    up: Tensor
    """[outputs, rank]"""
    scale: float
    affine: Tensor | None = None
    """Float32 [2, outputs]: the gains and the offsets, which DoRA needs."""

    @property
    def rank(self) -> int:
        return len(self.down)


@dataclass(frozen=True, slots=True)
class PackedAdapter:
    """An adapter's updates in a back end's own layout. Its memory is freed with it."""

    updates: Any
    nbytes: int


class AdapterTable(Protocol):
    """The adapter in each slot, for one model's sites. Compiled programs see what is put later."""

    def pack(self, updates: Mapping[Site, LowRank]) -> PackedAdapter:
        """Safe from any thread. An update may be rounded to the precision of its site's matrix."""

    def put(self, slot: int, adapter: PackedAdapter | None) -> None:
        """None empties the slot. Call it between steps, while none in flight names the slot."""
