"""Joins loading, saving and offering to an engine. It has no threads and touches no tensors."""

from collections.abc import Callable, Sequence

from instep_core.kv_messages import BlockSource, SourceLoad, Tier
from instep_workers.engine.engine import Engine
from instep_workers.kv_cache.table import PositionTable
from instep_workers.kv_stores.store import BlockStore
from instep_workers.kv_transfer.blocks import BlockFormat
from instep_workers.kv_transfer.finder import Finder, Holdings
from instep_workers.kv_transfer.loader import Loader
from instep_workers.kv_transfer.meters import Meter
from instep_workers.kv_transfer.offers import Offers
from instep_workers.kv_transfer.saver import Saver
from instep_workers.kv_transfer.tasks import AskTask, Copier, LoadTask


class Transfer:
    """One engine's traffic in blocks, which implements its `TransferHooks`. Not thread-safe."""

    def __init__(
        self,
        engine: Engine,
        block_format: BlockFormat,
        scope: str,
        stores: Sequence[BlockStore],
        copier: Copier,
        clock: Callable[[], float],
        *,
        has_peers: bool,
        always_load: bool = False,
    ) -> None:
        scheduler = engine.scheduler
        self.holdings = holdings = Holdings(
            scope=scope,
            format=block_format,
            storage=engine.storage,
            cache=scheduler.cache,
            stores=stores,
        )
        self._copier, self._clock = copier, clock
        self.meters: dict[BlockSource, Meter] = {store.tier: Meter() for store in stores}
        if has_peers:
            self.meters["peer"] = Meter()
        self.loader = Loader(
            holdings,
            copier,
            self.meters,
            clock,
            lambda: scheduler.step_size.prefill_rate,
            always=always_load,
        )
        self.offers = Offers(holdings, scheduler, clock)
        self._saver = Saver(holdings, copier, self.meters, clock)
        if stores:
            scheduler.cache.observer = self._saver

    @property
    def deadline(self) -> float:
        return min(self.loader.deadline, self.offers.deadline)

    @property
    def due(self) -> bool:
        return self._copier.has_finished or self._saver.ready or self.deadline <= self._clock()

    @property
    def copying(self) -> bool:
        return bool(self.loader.loads) or self._saver.active

    @property
    def clearing(self) -> bool:
        return self._saver.clearing

    def collect(self) -> None:
        for task in self._copier.take_finished():
            if isinstance(task, LoadTask | AskTask):
                self.loader.finish(task)
            else:
                self._saver.finish(task)
        self.loader.expire()

    def dispatch(self) -> None:
        self._saver.start()
        self.offers.answer_due()

    def stored_tokens(self, table: PositionTable, cached: int) -> int:
        if not self.holdings.stores:
            return cached
        finder = Finder(self.holdings, table, self.holdings.names(table))
        return finder.longest(len(table), cached) or cached

    def clear(self) -> None:
        self.offers.clear()
        self._saver.clear()

    def tier_changes(self) -> dict[tuple[Tier, int], bool]:
        return {
            (store.tier, name): listed
            for store in self.holdings.stores
            for name, listed in store.take_changes().items()
        }

    def sources(self) -> tuple[SourceLoad, ...]:
        sizes: dict[BlockSource, tuple[int, int]] = {
            store.tier: (store.used_bytes, store.capacity_bytes) for store in self.holdings.stores
        }
        return tuple(
            meter.report(source, *sizes.get(source, (0, 0)))
            for source, meter in self.meters.items()
        )

    def close(self) -> None:
        for store in self.holdings.stores:
            store.close()
