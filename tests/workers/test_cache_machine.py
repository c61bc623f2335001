"""Tables and caches under any order of operations: nothing goes stale, and nothing leaks."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from instep_kernels.batch import NO_SLOT
from instep_workers.kv_cache.prefix_cache import PrefixCache
from instep_workers.kv_cache.table import PositionTable
from tests.support.toy import LAYOUTS, ToyMemory

# Long runs of few values, so that sequences often share a prefix and part within a page.
runs = st.tuples(st.integers(0, 1), st.integers(1, 40)).map(lambda run: [run[0]] * run[1])
anyone = st.integers(0, 99)


class CacheMachine(RuleBasedStateMachine):
    def __init__(self, layout, reached):
        super().__init__()
        self.memory = ToyMemory(pages=12 * len(layout["windows"]), **layout)
        self.storage = self.memory.storage
        self.cache = PrefixCache(self.storage)
        self.tables = []
        self.reached = reached

    def pick(self, index):
        return self.tables[index % len(self.tables)]

    def add(self, table):
        self.tables.append(table)
        if len(self.tables) > 4:
            self.tables.pop(0).release()

    def schedule(self, table, count, snapshots=()):
        count = min(count, table.unscheduled)
        if not count or table.pages_wanted(count) > self.storage.pages.available:
            return False
        before = self.storage.pages.held
        wanted = table.pages_wanted(count)
        assert table.schedule(count, [n for n in snapshots if n < table.scheduled + count])
        assert self.storage.pages.held <= before + wanted
        return True

    @initialize(items=runs)
    def first(self, items):
        self.add(PositionTable(self.storage, items))

    @rule(like=anyone, shared=anyone, more=runs, salt=st.sampled_from([0, 0, 0, 1]))
    def start(self, like, shared, more, salt):
        table = PositionTable(
            self.storage, self.pick(like).items[:shared] + more, namespace=(salt,)
        )
        table.start_from(self.cache.match(table, len(table) - 1).prefix)
        self.reached["hit"] += table.committed > 0
        self.reached["hit within a page"] += table.committed % 16 > 0
        self.add(table)

    @rule(which=anyone, items=runs)
    def append(self, which, items):
        self.pick(which).append(items)

    @rule(which=anyone, count=st.integers(1, 50), snapshot=st.integers(1, 50), keep=st.booleans())
    def commit(self, which, count, snapshot, keep):
        table = self.pick(which)
        length = table.committed + snapshot
        if self.schedule(table, count, [length]):
            self.memory.compute(table)
            self.cache.commit(table, [length] if length in table.state_writes else [])
            self.reached["commit"] += 1
        if keep:
            self.cache.keep_all(table)

    @rule(which=anyone, drafts=st.lists(st.integers(0, 1), max_size=18), rejected=anyone)
    def check_drafts(self, which, drafts, rejected):
        table = self.pick(which)
        if self.schedule(table, table.unscheduled):
            for token in drafts:
                table.schedule_draft(token)
            self.memory.compute(table)
            self.reached["rejected"] += bool(count := rejected % (table.drafted + 1))
            table.reject_drafts(count)
            self.cache.commit(table)

    @rule(which=anyone, count=st.integers(1, 50))
    def fail(self, which, count):
        table = self.pick(which)
        before = table.committed, list(table.items)
        if self.schedule(table, count):
            self.memory.compute(table, garbage=True)
            table.abort()
            self.reached["failure"] += 1
        assert (table.committed, table.items) == before

    @rule(which=anyone)
    def preempt(self, which):
        self.cache.keep_all(self.pick(which))
        self.pick(which).release()

    @rule(count=st.integers(1, 4))
    def evict(self, count):
        for _ in range(min(count, self.storage.pages.kept)):
            self.storage.pages.evict()
            self.reached["evict"] += 1

    @invariant()
    def contents_are_right(self):
        for table in self.tables:
            assert table.committed == table.scheduled <= len(table)
            self.memory.check(table)

    @invariant()
    def every_reference_is_counted(self):
        pages = Counter(page for table in self.tables for group in table.pages for page in group)
        slots = Counter(table.state for table in self.tables)
        for pool, references in ((self.storage.pages, pages), (self.storage.slots, slots)):
            if pool:
                del references[NO_SLOT]
                assert pool.held == len(references)
                assert all(pool.holders(entry) == n for entry, n in references.items())
                assert pool.leaked() == 0
        assert not self.storage.slots or self.storage.slots.kept <= self.storage.max_snapshots

    def teardown(self):
        for table in self.tables:
            table.release()
        self.cache.clear()
        for pool in filter(None, (self.storage.pages, self.storage.slots)):
            assert (pool.held, pool.kept, pool.leaked()) == (0, 0, 0)
        assert not self.cache.tree.children, "the tree keeps nodes that lead to nothing"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_order_of_operations(layout):
    reached = Counter()
    run_state_machine_as_test(
        lambda: CacheMachine(LAYOUTS[layout], reached),
        settings=settings(
            max_examples=80,
            stateful_step_count=60,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert len(reached) == 6 and all(reached.values()), reached
