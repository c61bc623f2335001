"""A model with no arithmetic, which notices any cache slot that is stale, shared or missing.

Each slot stores a hash of all the items up to its position, as real keys depend on them.
"""

from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS, first_visible
from instep_workers.kv_cache.pool import Pool
from instep_workers.kv_cache.storage import Storage

LAYOUTS = {
    "full": {"windows": (None,)},
    "sliding": {"windows": (20,)},
    "mixed": {"windows": (None, 5, 33)},
    "recurrent": {"windows": (None,), "slots": 40},
}


def prefix_hashes(items):
    """One for each length, from zero."""
    hashes = [0]
    for item in items:
        hashes.append(hash((hashes[-1], item)))
    return hashes


class ToyMemory:
    def __init__(self, pages, windows, slots=0, max_snapshots=4):
        self._pages = [[None] * PAGE_TOKENS for _ in range(pages)]
        self._states = [None] * slots
        self.storage = Storage(
            windows=windows,
            pages=Pool(pages),
            copy_page=self._copy,
            slots=Pool(slots) if slots else None,
            max_snapshots=max_snapshots if slots else 0,
        )

    def _copy(self, source, destination):
        self._pages[destination] = list(self._pages[source])

    def check(self, table):
        """Everything that the next token would read holds what this table's items imply."""
        hashes = prefix_hashes(table.items[: table.committed])
        for group, window in enumerate(self.storage.windows):
            for position in range(first_visible(table.committed, window), table.committed):
                page = table.pages[group][position // PAGE_TOKENS]
                assert page != NO_SLOT
                assert self._pages[page][position % PAGE_TOKENS] == (group, hashes[position + 1])
        if self.storage.slots:
            state = 0 if table.state == NO_SLOT else self._states[table.state]
            assert state == hashes[-1]

    def compute(self, table, *, garbage=False):
        """Runs the scheduled step. One that fails may leave anything where it was to write."""
        self.check(table)
        hashes = prefix_hashes(table.items[: table.scheduled])
        for group, pages in enumerate(table.pages):
            for position in range(table.committed, table.scheduled):
                page = pages[position // PAGE_TOKENS]
                assert self.storage.pages.is_private(page)
                value = None if garbage else (group, hashes[position + 1])
                self._pages[page][position % PAGE_TOKENS] = value
        for length, slot in table.state_writes.items():
            assert self.storage.slots.is_private(slot)
            self._states[slot] = None if garbage else hashes[length]
