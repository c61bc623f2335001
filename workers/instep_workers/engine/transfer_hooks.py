"""What the engine needs of tiers and peers. `kv_transfer` implements it."""

from typing import Protocol

from instep_core.kv_messages import SourceLoad, Tier
from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.table import PositionTable


class PageLoader(Protocol):
    """Brings a waiting sequence's pages into the prefix cache, while steps go on."""

    @property
    def loads(self) -> int:
        """How many loads are under way. Each takes the place of a running sequence."""

    @property
    def pages_to_come(self) -> int:
        """How many more pages their sequences need to start."""

    def has_sources(self, sequence: Sequence) -> bool: ...

    def begin(self, sequence: Sequence, cached: int, pages: int) -> bool:
        """Whether it should wait for more than `cached` items. It needs `pages` more to start.

        If so, `sequence.loading` is set until the wait ends.
        """

    def forget(self, sequence: Sequence) -> None: ...


class TransferHooks(Protocol):
    """The engine's traffic with its tiers and peers. No method but `close` waits."""

    @property
    def loader(self) -> PageLoader: ...

    @property
    def due(self) -> bool:
        """Whether `collect` or `dispatch` has anything to do now."""

    @property
    def deadline(self) -> float:
        """The time by which `due` will be true, at the latest."""

    @property
    def copying(self) -> bool: ...

    @property
    def clearing(self) -> bool: ...

    def collect(self) -> None:
        """Before a step: takes in the copies that have ended, and gives up late ones."""

    def dispatch(self) -> None:
        """After a step: saves and offers what it computed."""

    def stored_tokens(self, table: PositionTable, cached: int) -> int:
        """The table's longest prefix in the cache and the tiers together."""

    def clear(self) -> None:
        """Starts to empty the tiers. `clearing` says when that has ended."""

    def tier_changes(self) -> dict[tuple[Tier, int], bool]: ...

    def sources(self) -> tuple[SourceLoad, ...]: ...

    def close(self) -> None:
        """Saves what is unsaved."""
