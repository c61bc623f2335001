"""How many more workers fit in a machine's memory."""

import pytest

from instep_cluster.config import NoRoomError
from instep_cluster.supervision.room import LocalWorker, cache_for_new_workers
from instep_core.config import EngineConfig
from instep_core.messages import Load, WorkerInfo

MIB = 2**20
FIRST = WorkerInfo(
    pid=1,
    engine_id="",
    vocab_size=1,
    threads=1,
    kernels="",
    max_context=100,
    cache_tokens=4000,
    fixed_bytes=1000 * MIB,
    cache_bytes=4000 * MIB,
)
EMPTY, FULL = (LocalWorker(None, Load(memory_bytes=mib * MIB)) for mib in (1000, 5000))


def new_cache(count, tenants, free_mib, **settings):
    config = EngineConfig(model="any", **settings)
    return cache_for_new_workers(count, FIRST, tenants, config, free_mib * MIB)


def test_new_caches_take_half_of_what_is_left_and_at_least_one_context():
    assert new_cache(1, [FULL], 9000) is None
    assert new_cache(1, [FULL], 4000) == 1500
    assert new_cache(2, [FULL], 4000) == 500
    assert new_cache(1, [FULL], 1100) == 100
    with pytest.raises(
        NoRoomError, match=r"needs 1100 MiB more .* 1099 MiB are free .* at most 1,"
    ):
        new_cache(1, [FULL], 1099)


def test_memory_that_present_workers_will_still_take_is_not_free():
    assert new_cache(1, [EMPTY], 8000) == new_cache(1, [FULL], 4000)
    loading = LocalWorker(1500, None)
    assert new_cache(1, [FULL, loading], 6500) == new_cache(1, [FULL], 4000)


def test_a_cache_size_that_was_asked_for_is_kept():
    assert new_cache(1, [FULL], 5000, cache_tokens=4000) is None
    with pytest.raises(NoRoomError, match="at most 2,"):
        new_cache(2, [FULL], 9999, cache_tokens=4000)


def test_every_rank_counts():
    assert new_cache(1, [EMPTY], 16000, tensor_parallel=2) == new_cache(1, [EMPTY], 8000)


def test_each_workers_host_tier_is_spoken_for():
    assert new_cache(1, [FULL], 5000, kv_host_memory=500 * MIB) == new_cache(1, [FULL], 4000)
