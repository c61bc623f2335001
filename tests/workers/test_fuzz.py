"""Random traffic on a tiny cache gives each job the bits of a cold, lone run, and leaks nothing."""

import random
from collections import Counter

import pytest

from instep_workers.check.models.text import save_blurred_copy, save_target
from tests.support.engines import fresh_engine
from tests.support.traffic import CONTEXT, outcome, run_traffic

SEEDS = range(4)


@pytest.mark.parametrize("family", ["llama", "qwen2", "nemotron_h"])
def test_random_traffic(tmp_path, family):
    target = save_target(tmp_path / "target", family)
    drafts = [None, "ngram", *[save_blurred_copy(target, tmp_path / "draft")] * 2]
    lone, seen = fresh_engine(target, max_context=CONTEXT), Counter()
    for seed in SEEDS:
        chance = random.Random(seed)
        driver = fresh_engine(
            target,
            cache_tokens=CONTEXT,
            step_tokens=chance.choice((3, 7, 16, 50)),
            max_running=chance.choice((3, 8)),
            snapshot_memory=chance.choice((0, 100_000, 1_000_000)),
            draft=drafts[seed % len(drafts)],
            draft_tokens=chance.choice((1, 3, 6)),
        )
        for job_id, expected in run_traffic(driver, lone, chance).items():
            answer = driver.answers[job_id]
            assert outcome(answer) == expected, (seed, job_id)
            seen.update(cached=answer.cached, accepted=answer.accepted, rejected=answer.rejected)

        load = driver.engine.load()
        assert load.position_violations_total == load.drafter_failures_total == 0
        seen.update(preempted=load.preemptions_total)
        storages = [driver.engine.storage]
        if drafts[seed % len(drafts)] not in (None, "ngram"):
            storages.append(driver.engine.speculator.drafter.storage)
        for storage in storages:
            for pool in filter(None, (storage.pages, storage.slots)):
                assert pool.held == pool.leaked() == 0
        driver.engine.reset_cache()
        assert not driver.engine.scheduler.cache.tree.children
    assert all(seen[path] for path in ("cached", "accepted", "rejected", "preempted")), seen
