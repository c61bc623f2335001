"""A draft head's layers travel with the pages, and never reach a worker with another drafter."""

from dataclasses import replace

from instep_workers.check.models.pairs import HEAD_PAIRS
from instep_workers.kv_stores.host import HostStore
from tests.support.engines import fresh_engine, random_prompt, saved_blocks
from tests.support.vision import SMALL_IMAGE_TOKEN
from tests.workers.speculation import test_matrix

PROMPT = random_prompt(90, vocab=SMALL_IMAGE_TOKEN)
SAMPLING = replace(test_matrix.SAMPLED, max_tokens=30)


def test_loaded_pages_give_the_same_drafts(saved_pair, pair_name):
    (target, draft), host = saved_pair(pair_name), HostStore(2**28)
    first, second = (
        fresh_engine(target, draft=draft, draft_tokens=3, stores=[host]) for _ in range(2)
    )
    cold, loaded = (driver.generate(PROMPT, SAMPLING) for driver in (first, second))
    assert second.loaded_tokens() == {"host": len(PROMPT) - 1}
    assert loaded.accepted + loaded.rejected
    if pair_name in HEAD_PAIRS:
        assert (loaded.accepted, loaded.rejected) == (cold.accepted, cold.rejected)
    plain = fresh_engine(target, stores=[host]).generate(PROMPT, SAMPLING)
    assert plain.cached == (0 if pair_name in HEAD_PAIRS else len(PROMPT) - 1)
    assert loaded.bits == cold.bits == plain.bits


def test_blocks_carry_nothing_stale(saved_pair, pair_name):
    target, draft = saved_pair(pair_name)
    assert saved_blocks(target, 0, draft=draft) == saved_blocks(target, 0x3C, draft=draft)


def test_a_draft_model_reads_a_loaded_prompt_a_little_in_each_step(saved_pair):
    target, _ = saved_pair("ngram-dense")
    host, sampling = HostStore(2**28), replace(SAMPLING, max_tokens=40)
    prompt = random_prompt(300)
    cold = fresh_engine(target, stores=[host]).generate(prompt, sampling)
    driver = fresh_engine(target, draft=target, draft_tokens=3, stores=[host], step_tokens=256)
    drafter, rows = driver.engine.speculator.drafter, []
    run = drafter._program
    drafter._program = lambda batch: rows.append(len(batch.tokens)) or run(batch)
    loaded = driver.generate(prompt, sampling)
    assert driver.loaded_tokens() == {"host": len(prompt) - 1} and loaded.bits == cold.bits
    assert rows[:18] == [16] * 18 and max(rows) < 48
    # The model is its own drafter, so a token out of place would show as a rejection.
    assert loaded.accepted and not loaded.rejected
