"""Random traffic on a tiny cache gives each job the bits of a cold, lone run, and leaks nothing."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.drafters.plain import save_blurred_copy, save_target
from tests.support.engines import GREEDY, SAMPLED, fresh_engine, random_prompt, score_bits

CONTEXT = 160
SEEDS = range(4)


def random_request(chance):
    """Prompts branch off a few stems at any token, so that they share parts of pages."""
    stem = random_prompt(chance.randint(1, 110), seed=chance.randrange(3))
    prompt = stem + random_prompt(chance.choice((0, 0, 1, 20)), seed=chance.randrange(3, 6))
    sampling = replace(
        chance.choice((GREEDY, SAMPLED)),
        max_tokens=chance.choice((0, 1, 5, 30, 60)),
        stop_token_ids=frozenset(chance.sample(range(200), 3)),
        score_prompt=chance.random() < 0.3,
    )
    ends = chance.sample(range(1, len(prompt) + 1), min(len(prompt), chance.choice((0, 2, 12))))
    return prompt, sampling, tuple(sorted(ends))


def outcome(answer, skipped=0):
    assert answer.error is None
    return (
        answer.tokens[skipped:],
        score_bits(answer.scores[skipped:]),
        score_bits(answer.started.prompt_scores),
        answer.finish,
    )


def run_traffic(driver, lone, chance):
    """Returns what each job that was not cancelled should have answered."""
    expected = {}
    for _ in range(30):
        prompt, sampling, ends = random_request(chance)
        lone.engine.reset_cache()
        whole = lone.generate(prompt, sampling)
        # As after another worker's death.
        moved = chance.randrange(len(whole.tokens) or 1) if chance.random() < 0.2 else 0
        job_id = driver.submit(
            prompt, sampling, message_ends=ends, generated=tuple(whole.tokens[:moved])
        )
        expected[job_id] = outcome(whole, skipped=moved)
        for _ in range(chance.choice((0, 0, 1, 3, 20))):
            driver.step()
        live = [job_id for job_id in expected if not driver.answers[job_id].finish]
        if live and chance.random() < 0.15:
            driver.engine.cancel(victim := chance.choice(live))
            del expected[victim]
        if chance.random() < 0.05:
            driver.engine.reset_cache()
    driver.finish()
    return expected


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
        storages = [driver.engine._storage]
        if drafts[seed % len(drafts)] not in (None, "ngram"):
            storages.append(driver.engine._speculator._drafter._storage)
        for storage in storages:
            for pool in filter(None, (storage.pages, storage.slots)):
                assert pool.held == pool.leaked() == 0
        driver.engine.reset_cache()
        assert not driver.engine._scheduler.cache._top.children
    assert all(seen[path] for path in ("cached", "accepted", "rejected", "preempted")), seen
