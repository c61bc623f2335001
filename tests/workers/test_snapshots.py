"""Recurrent state is reused from snapshots, within one budget of bytes."""

from dataclasses import replace

import pytest

from tests.support.engines import SAMPLED, fresh_engine, random_prompt

SHORT = replace(SAMPLED, max_tokens=4)


@pytest.fixture(params=["lfm2", "nemotron_h", "qwen3_5"])
def hybrid(request, small_model):
    return small_model(request.param)


def test_a_fork_is_noticed_and_then_served(hybrid):
    driver = fresh_engine(hybrid, cache_tokens=32768)
    for common, shared in enumerate((1500, 1600)):
        cached = []
        for seed in range(8):
            own = (3 + seed, *random_prompt(2199 - shared, seed=10 + seed))
            prompt = (*random_prompt(shared, seed=common), *own)
            answer = driver.generate(prompt, SHORT)
            cached.append(answer.cached)
            if seed in (1, 2, 7):
                assert answer.bits == fresh_engine(hybrid).generate(prompt, SHORT).bits
        assert cached == [0, 0, *[shared] * 6]
    missed = dict(driver.engine.load().missed_tokens_total)
    assert missed["no_snapshot"] == 1500 + 1600
    assert missed["new"] == 2 * 2200 + 7 * (700 + 600)


def test_a_long_chat_stays_within_the_budget(hybrid):
    slot_bytes = fresh_engine(hybrid).engine.storage.slot_bytes
    budget = 10 * slot_bytes + 1
    driver = fresh_engine(hybrid, snapshot_memory=budget)
    history, ends, used = (), (), []
    for turn in range(200):
        history += random_prompt(6, seed=turn)
        ends += (len(history),)
        answer = driver.generate(history, SHORT, message_ends=ends)
        assert answer.cached == max(len(history) - 7, 0)
        prompt, history = history, history + tuple(answer.tokens)
        used.append(driver.engine.load().snapshot_bytes)
    assert max(used) == used[-1] == 10 * slot_bytes
    assert driver.engine.storage.slots.touched < 16, "memory was touched beyond the budget"
    assert answer.bits == fresh_engine(hybrid).generate(prompt, SHORT).bits

    # The first turns' snapshots are long gone, which costs only time.
    early = driver.generate(history[:26], SHORT)
    assert early.cached == 0
    assert early.bits == fresh_engine(hybrid).generate(history[:26], SHORT).bits


def test_every_message_end_of_a_cold_prompt_gets_a_snapshot(hybrid):
    prompt, ends = random_prompt(200), tuple(range(5, 200, 5))
    driver = fresh_engine(hybrid)
    driver.generate(prompt, SHORT, message_ends=ends)
    assert [driver.generate((*prompt[: end + 2], 0), SHORT).cached for end in ends] == list(ends)


def test_without_snapshots_nothing_is_reused(hybrid):
    driver = fresh_engine(hybrid, snapshot_memory=0)
    first, second = (driver.generate(random_prompt(50), SHORT) for _ in range(2))
    assert (second.cached, driver.engine.load().snapshot_bytes) == (0, 0)
    assert first.bits == second.bits


@pytest.mark.parametrize("length", [100, 520, 600])
def test_choices_compute_their_prompt_once(hybrid, length):
    driver, prompt = fresh_engine(hybrid), random_prompt(length)
    answers = driver.generate_all([prompt] * 3, SHORT)
    assert [answer.cached for answer in answers] == [0, length - 1, length - 1]
    assert answers[0].bits == answers[1].bits == answers[2].bits


def test_a_snapshot_goes_with_its_page(hybrid):
    driver = fresh_engine(hybrid, cache_tokens=128)
    for seed in range(100):
        driver.generate(random_prompt(5 + seed % 30, seed), SHORT)
    storage = driver.engine.storage
    assert 0 < storage.slots.kept <= 3 * storage.pages.size
