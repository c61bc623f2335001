"""The pages and the slot that a load fills, until the prefix cache takes them."""

from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_cache.pool import Pool
from instep_workers.kv_cache.storage import pages_for
from instep_workers.kv_cache.table import PositionTable, Prefix
from instep_workers.kv_transfer.blocks import STATE, Block
from instep_workers.kv_transfer.finder import Holdings
from instep_workers.kv_transfer.tasks import Rows


class Landing:
    """Holds the blocks of one prefix on the device: those that were there, and those to come."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._rows: dict[Block, Rows] = {}
        self.pages = 0
        """How many pages it holds."""

    def hold(self, block: Block, rows: Rows) -> None:
        pool = self._pool(block)
        for entry in _entries(rows):
            pool.hold(entry)
        self._add(block, rows)

    def has_room(self, blocks: list[Block]) -> bool:
        storage, parts = self._holdings.storage, self._holdings.format.parts
        paged = [block for block in blocks if block.part != STATE]
        pages = sum(len(block.pages) * len(parts[block.part].groups) for block in paged)
        slots = storage.slots.available if storage.slots else 0
        return pages <= storage.pages.available and len(blocks) - len(paged) <= slots

    def allocate(self, block: Block) -> Rows:
        pool = self._pool(block)
        if block.part == STATE:
            rows = Rows(STATE, ((pool.allocate(),),))
        else:
            groups = self._holdings.format.parts[block.part].groups
            numbers = tuple(tuple(pool.allocate() for _ in groups) for _ in block.pages)
            rows = Rows(block.part, numbers)
        self._add(block, rows)
        return rows

    def drop(self, block: Block) -> None:
        pool, entries = self._pool(block), _entries(self._rows.pop(block))
        for entry in reversed(entries):
            pool.release(entry)
        self.pages -= 0 if block.part == STATE else len(entries)

    def release(self) -> None:
        # Last pages first: they are evicted in this order.
        for block in sorted(self._rows, key=lambda block: -block.end):
            self.drop(block)

    def publish(self, source: PositionTable) -> None:
        """Gives the prefix cache all that is held, as if `source` had computed it."""
        holdings = self._holdings
        length = max((block.end for block in self._rows), default=0)
        pages = [[NO_SLOT] * pages_for(length) for _ in holdings.storage.windows]
        state, with_tail = NO_SLOT, set()
        for block, rows in self._rows.items():
            if block.end == length:
                with_tail.add(block.part)
            if block.part == STATE:
                state = rows.numbers[0][0]
                continue
            for index, numbers in zip(block.pages, rows.numbers, strict=True):
                for group, page in zip(
                    holdings.format.parts[block.part].groups, numbers, strict=True
                ):
                    pages[group][index] = page
        if len(with_tail - {STATE}) < len(holdings.format.parts):
            # A last page that some groups lack would displace a shorter one that they all have.
            length, state = length - length % PAGE_TOKENS, NO_SLOT
        table = PositionTable(holdings.storage, source.items[:length], namespace=source.namespace)
        table.start_from(Prefix(length, [group[: pages_for(length)] for group in pages], state))
        holdings.cache.keep_all(table)
        table.release()

    def _add(self, block: Block, rows: Rows) -> None:
        self._rows[block] = rows
        self.pages += 0 if block.part == STATE else len(_entries(rows))

    def _pool(self, block: Block) -> Pool:
        pool = self._holdings.storage.slots if block.part == STATE else self._holdings.storage.pages
        assert pool is not None
        return pool


def _entries(rows: Rows) -> list[int]:
    return [entry for row in rows.numbers for entry in row]
