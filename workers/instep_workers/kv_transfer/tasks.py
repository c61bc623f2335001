"""The seam between deciding what to copy and copying it.

The deciding half has no threads and no tensors. It hands tasks to a `Copier`, which fills in their
results and hands them back.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from instep_core.kv_messages import BlockFailure, BlockOffer, BlockQuery, BlockSource, Tier

next_stamp = count().__next__
"""A thread-safe counter, which tells whether a lookup came before a wait for the device."""


@dataclass(frozen=True, slots=True)
class Rows:
    """Where a block lies on the device."""

    part: int
    numbers: tuple[tuple[int, ...], ...]
    """For each of its pages, the page in each of the part's groups. Of a snapshot, its slot."""
    end: int = 0
    """The block's end. What its last page or its slot holds past that is read as zeros."""


@dataclass(frozen=True, slots=True)
class Cached:
    """A block in the prefix cache. Nothing holds it there, so that no copy delays a step."""

    rows: Rows
    intact: Callable[[], bool]
    """Whether it is still cached. A copy is valid if this holds after it. Safe from any thread."""
    stamp: int = field(default_factory=next_stamp)


Origin = Cached | Tier
"""Where this worker has a block."""


@dataclass(slots=True, eq=False)
class BlockLoad:
    key: bytes
    source: BlockSource
    rows: Rows
    """Private to the load. A block with more pages than these gives its last."""
    size: int
    failure: BlockFailure | None = "late"
    """None once it is verified and written."""


@dataclass(slots=True, eq=False)
class LoadTask:
    """Copies blocks to the device, once the steps that were started before it have ended."""

    blocks: list[BlockLoad]
    peer: str = ""
    seconds: float = 0.0


@dataclass(slots=True, eq=False)
class BlockSave:
    key: bytes
    origin: Origin
    prefix_hash: int | None
    since: float = math.inf
    """When its job began to compute, on the engine's clock."""
    saved_bytes: int = 0


@dataclass(slots=True, eq=False)
class SaveTask:
    """Copies blocks to a tier. A tier's saves and clears run in the order that they started."""

    tier: Tier
    blocks: list[BlockSave]
    seconds: float = 0.0


@dataclass(slots=True, eq=False)
class ClearTask:
    tier: Tier
    cleared: bool = False


@dataclass(slots=True, eq=False)
class AskTask:
    """Asks a peer what it has."""

    peer: str
    query: BlockQuery
    offer: BlockOffer | None = None
    """None if the peer did not answer."""


Task = LoadTask | SaveTask | ClearTask | AskTask


class Copier(Protocol):
    """Runs tasks beside the engine's steps. No method waits for a store, a peer or the device."""

    @property
    def has_finished(self) -> bool: ...

    def start(self, task: Task) -> None: ...

    def abandon(self, task: LoadTask | SaveTask | AskTask) -> None:
        """Starts no more of its copies. A load or a question then finishes, whatever hangs."""

    def take_finished(self) -> list[Task]:
        """Each task comes back once, and from then on writes to no page."""
