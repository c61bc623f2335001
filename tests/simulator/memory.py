"""A toy model's cache as blocks, with a record of whose each page is.

Equal tokens give equal pages, so no answer shows a page that crossed tenants or outlived a reset.
"""

import math
from array import array
from typing import NamedTuple

from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_transfer import envelope
from instep_workers.kv_transfer.blocks import STATE, BlockFormat, Part

_WORD = 8


class Owner(NamedTuple):
    """The jobs that may share a page: one tenant's, on one worker, between two of its resets."""

    worker: str
    resets: int
    cache_salt: str


class Ledger:
    """A cluster's owners, by the numbers that blocks end with, and when each was reset."""

    def __init__(self, breaches):
        self.breaches = breaches
        self.owners = []
        self.reset_at = {}

    def number(self, owner):
        if owner not in self.owners:
            self.owners.append(owner)
        return self.owners.index(owner)

    def reassign(self, data, key, worker, resets):
        """The same block, as that worker's."""
        owner, data = Owner(worker, resets, self.owner_of(data).cache_salt), data.copy()
        data.data[-_WORD:] = self.number(owner).to_bytes(_WORD, "little")
        envelope.seal(data, key)
        return data

    def owner_of(self, data):
        return self.owners[int.from_bytes(data[-_WORD:].tobytes(), "little")]


class ToyMemory:
    """Stands for `BlockMemory`, and watches every read of one worker's pages."""

    def __init__(self, model, ledger):
        self._model, self._ledger = model, ledger
        windows = model.storage.windows
        parts = []
        for kind in sorted(set(windows), key=lambda window: window or 0):
            groups = tuple(group for group, window in enumerate(windows) if window == kind)
            parts.append(Part(kind, groups, (len(groups) * PAGE_TOKENS + 1) * _WORD))
        self.format = BlockFormat(
            layout_id="toy", parts=tuple(parts), state_bytes=2 * _WORD if model.storage.slots else 0
        )
        self.loading_for = None
        """The owner and the time of arrival of the job whose load is running."""
        self._page_owners, self._slot_owners = {}, {}

    def record_bytes(self, part):
        return self.format.state_bytes if part == STATE else self.format.parts[part].page_bytes

    def settle(self):
        pass

    def watch(self, span, owner, *, first):
        """A job's first span reads all that it did not compute. Any span may begin a page."""
        if first and span.start:
            read = [page for table in span.pages for page in table[: -(-span.start // PAGE_TOKENS)]]
            owners = {self._page_owners[page] for page in read if page != NO_SLOT}
            if span.state_read != NO_SLOT:
                owners.add(self._slot_owners[span.state_read])
            if owners - {owner}:
                self._ledger.breaches.append(f"{owner} read the cache of {owners - {owner}}.")
        for table in span.pages:
            for page in table[span.start // PAGE_TOKENS :]:
                self._page_owners[page] = owner
        for _, slot in span.state_writes:
            self._slot_owners[slot] = owner

    def copy_page(self, source, destination):
        self._page_owners[destination] = self._page_owners[source]
        self._model.copy_page(source, destination)

    def gather(self, rows, payload):
        words = array("q")
        for row in rows.numbers:
            for number in row:
                state = rows.part == STATE
                words.extend([self._model.states[number]] if state else self._model.pages[number])
            owners = self._slot_owners if rows.part == STATE else self._page_owners
            words.append(self._ledger.number(owners[row[0]]))
        payload.data[:] = words.tobytes()

    def scatter(self, rows, payload):
        ledger, storage, (owner, arrived) = self._ledger, self._model.storage, self.loading_for
        source = ledger.owner_of(payload)
        if source.cache_salt != owner.cache_salt:
            ledger.breaches.append(f"A block crossed tenants, from {source} to {owner}.")
        if ledger.reset_at.get(source, math.inf) < arrived:
            ledger.breaches.append(f"A block of {source} was loaded after its reset.")
        words, at = array("q", payload.tobytes()).tolist(), 0
        for row in rows.numbers:
            for number in row:
                if not (storage.slots if rows.part == STATE else storage.pages).is_private(number):
                    ledger.breaches.append("A load wrote to memory that it did not hold alone.")
                if rows.part == STATE:
                    self._model.states[number], self._slot_owners[number] = words[at], owner
                else:
                    self._model.pages[number] = words[at : at + PAGE_TOKENS]
                    self._page_owners[number] = owner
                at += PAGE_TOKENS
            at += 1
