"""A worker that may load pages keeps a bounded run of its cache resident."""

import ctypes
import mmap
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from instep_core.config import EngineConfig
from instep_workers.check.driver import Driver
from instep_workers.kv_cache.pool import Pool
from instep_workers.kv_transfer import prefault
from instep_workers.kv_transfer.prefault import Prefaulter, populate
from instep_workers.startup.build import start_engine
from tests.support.engines import SAMPLED, random_prompt
from tests.support.server import eventually

pytestmark = pytest.mark.skipif(
    not populate(np.zeros(1, np.uint8)), reason="Only Linux 5.14 and later can prefault"
)
PAGES = 32


@pytest.fixture
def rows():
    """A page of the cache for each of the system's."""
    memory = mmap.mmap(-1, PAGES * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(PAGES, -1)


def resident(rows):
    flags = (ctypes.c_ubyte * PAGES)()
    address, size = ctypes.c_void_p(rows.ctypes.data), ctypes.c_size_t(rows.nbytes)
    assert ctypes.CDLL(None).mincore(address, size, flags) == 0
    return sum(flag & 1 for flag in flags)


def test_the_run_follows_the_pages_in_use_and_changes_no_byte(rows):
    pool = Pool(PAGES)
    rows[10] = 7
    prefaulter = Prefaulter(rows, pool, 8, lambda: False)
    assert resident(rows) == 8 + 1
    for used, expected in ((5, 13), (30, PAGES)):
        while pool.touched < used:
            rows[pool.allocate(), 0] |= 0
        prefaulter.top_up()
        eventually(lambda expected=expected: resident(rows) == expected)
    assert (rows[10] == 7).all()


def test_the_run_waits_while_a_peer_fetches_and_then_goes_on(rows, monkeypatch):
    pool, now, seen = Pool(PAGES), [1.0], []

    def sleep(seconds):
        seen.append(resident(rows))
        now[0] += seconds

    monkeypatch.setattr(prefault, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    prefaulter = Prefaulter(rows, pool, 8, lambda: False)
    pool.allocate()
    prefaulter.pause()
    prefaulter.top_up()
    eventually(lambda: resident(rows) == 9)
    assert seen == [8]


@pytest.mark.parametrize(("busy", "expected"), [(False, 4), (True, 0)])
def test_the_run_is_bounded_and_gives_way_to_jobs(rows, monkeypatch, busy, expected):
    monkeypatch.setattr(prefault, "MOST_BYTES", 4 * mmap.PAGESIZE)
    Prefaulter(rows, Pool(PAGES), PAGES, lambda: busy)
    assert resident(rows) == expected


@pytest.mark.parametrize("settings", [{}, {"kv_host_memory": 2**24}, {"has_peers": True}])
def test_only_a_worker_with_tiers_or_peers_prefaults(llama, monkeypatch, settings):
    calls = []
    monkeypatch.setattr(prefault, "populate", lambda memory: not calls.append(len(memory)))
    config = EngineConfig(model=str(llama), cache_tokens=1024, max_context=128, **settings)
    with closing(start_engine(config)[0]) as engine:
        at_start = len(calls)
        assert bool(at_start) == bool(settings)
        Driver(engine).generate(random_prompt(40), SAMPLED)
        eventually(lambda: len(calls) > at_start or not settings)
    assert bool(calls) == bool(settings)
