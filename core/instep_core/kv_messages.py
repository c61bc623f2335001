"""What routers and workers tell each other about KV blocks in tiers and on peers."""

from dataclasses import dataclass
from typing import Literal

Tier = Literal["host", "disk"]
BlockSource = Literal["host", "disk", "peer"]
BlockFailure = Literal["missing", "damaged", "late", "unsaved"]


@dataclass(frozen=True, slots=True)
class Peer:
    """Another worker that has a job's pages, in its cache or its tiers."""

    address: str
    """Opaque to the worker, which hands it to `Peers`."""
    computing: bool = False
    """Whether it has a job with these very tokens, whose pages this job then waits for."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockQuery:
    """Asks a peer which KV blocks it has of a sequence."""

    scope: str
    """Names the engine id and the blocks' layout. A peer with another has nothing to offer."""
    items: tuple[int, ...]
    cache_salt: str
    limit: int
    """The longest prefix that is of use."""
    unbroken: tuple[range, ...] = ()
    """Runs that no prefix may end inside."""
    after: int = 0
    """The length that the asker has already."""
    wait: bool = False
    """Whether the answer may wait, for about a second, until there is more than that."""


@dataclass(frozen=True, slots=True)
class BlockOffer:
    """A peer's answer to a `BlockQuery`."""

    length: int = 0
    """It has the blocks of this prefix."""
    pending: bool = False
    """Whether it is still computing the sequence. If so, it offers only full-attention blocks."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceLoad:
    """A worker's traffic with one tier, or with its peers. For peers, to save is to serve."""

    source: BlockSource
    loaded_tokens_total: int = 0
    loaded_bytes_total: int = 0
    load_seconds_total: float = 0.0
    saved_bytes_total: int = 0
    save_seconds_total: float = 0.0
    declined_tokens_total: int = 0
    """Tokens that it had, and that were computed because that was expected to be quicker."""
    failures_total: tuple[tuple[BlockFailure, int], ...] = ()
    used_bytes: int = 0
    capacity_bytes: int = 0


@dataclass(frozen=True, slots=True)
class TierEvents:
    """KV events of one tier: the prefix hashes that it has gained and lost."""

    tier: Tier
    listed: tuple[int, ...] = ()
    unlisted: tuple[int, ...] = ()
