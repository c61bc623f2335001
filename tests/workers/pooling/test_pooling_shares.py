"""Fair shares of an embedder, counted in tokens."""

from collections import Counter

from instep_core.tenants import Tenant
from instep_workers.check.models.text import random_prompt
from instep_workers.check.pooling import pack_job, run_jobs
from instep_workers.pooling.engine import PoolingEngine
from tests.support.pooling import pooling_engine

TEXTS = [random_prompt(32, seed) for seed in range(4)]


def timed_by_tokens(model):
    """An engine on whose clock a step takes 20 ms, and a token one more."""

    def clock():
        load = engine._totals
        return 0.02 * load.steps + 0.001 * load.computed_tokens

    engine = PoolingEngine(pooling_engine(model).runner, clock)
    return engine, clock


def flood(engine, tenant, **fields):
    for number in range(60):
        engine.submit(pack_job(f"{tenant.id}{number}-0", TEXTS, tenant=tenant, **fields))


def test_a_query_passes_an_urgent_flood_and_keeps_its_bits(pooling_model):
    engine, clock = timed_by_tokens(pooling_model("bert"))
    query = pack_job("query", TEXTS[:1], tenant=Tenant("quiet"))
    alone, usual = run_jobs(engine, [query]), clock()
    flood(engine, Tenant("flood"), priority=-100)
    engine.step()

    began = clock()
    engine.submit(query)
    assert {progress.id: progress.vectors for progress in engine.step()}["query"] == alone
    assert clock() - began < 2 * usual and engine.load().waiting


def test_two_floods_get_tokens_by_weight(pooling_model):
    engine, _ = timed_by_tokens(pooling_model("bert"))
    flood(engine, Tenant("a"), priority=-100)
    flood(engine, Tenant("b", 3))
    ended = []
    while len(ended) < 40:
        ended += (progress.id[0] for progress in engine.step())
    assert Counter(ended[:40]) == {"a": 10, "b": 30}
