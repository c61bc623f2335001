"""Scoring a prompt uses the prefix cache, and returns the bits of a cold, lone run."""

import math
from dataclasses import replace

import pytest

from instep_workers.engine.score_cache import ScoreCache
from tests.support.engines import SAMPLED, fresh_engine, random_prompt
from tests.support.traffic import outcome
from tests.support.vision import VISION_FAMILIES, image_prompt

SCORING = replace(SAMPLED, max_tokens=2, score_prompt=True)
# Longer than the rows that one step scores, and than any small model's window.
SHOTS = random_prompt(150)
OPTIONS = [(*SHOTS, first, *random_prompt(4, seed=first)) for first in (10, 11, 12, 13)]


def cold(model, prompt, sampling=SCORING, **fields):
    answer = fresh_engine(model).generate(prompt, sampling, **fields)
    assert answer.cached == 0 and len(answer.started.prompt_scores) == len(prompt) - 1
    return outcome(answer)


@pytest.mark.parametrize("together", [False, True], ids=["in turn", "together"])
def test_options_share_their_prefix(model, together):
    driver = fresh_engine(model)
    if together:
        answers = driver.generate_all(OPTIONS, SCORING)
    else:
        answers = [driver.generate(option, SCORING) for option in OPTIONS]
    # The last shared position is computed, as its logits score a token that differs.
    hit = len(SHOTS) - 1
    # Recurrent state is saved where the second prompt was seen to leave the first.
    second = 0 if driver.engine.storage.slots else hit
    assert [answer.cached for answer in answers] == [0, second, hit, hit]
    assert outcome(answers[1]) == cold(model, OPTIONS[1])
    assert outcome(answers[3]) == cold(model, OPTIONS[3])


def test_choices_score_their_prompt_once(model):
    driver, prompt = fresh_engine(model), SHOTS[:135]
    ids = [driver.submit(prompt, SCORING, choice=choice) for choice in range(3)]
    driver.finish()
    assert [driver.answers[id_].cached for id_ in ids] == [0, len(prompt) - 1, len(prompt) - 1]
    assert outcome(driver.answers[ids[2]]) == cold(model, prompt, choice=2)


def test_kept_scores_serve_fewer_alternatives_and_not_more(llama):
    driver = fresh_engine(llama)
    for alternatives, hit in ((2, False), (0, True), (5, False), (3, True), (5, True)):
        sampling = replace(SCORING, logprobs=alternatives)
        answer = driver.generate(SHOTS, sampling)
        assert answer.cached == hit * (len(SHOTS) - 1)
        assert outcome(answer) == cold(llama, SHOTS, sampling)


def test_the_prompts_alternatives_count_and_not_the_answers(llama):
    driver = fresh_engine(llama)
    driver.generate(SHOTS, replace(SCORING, logprobs=5, prompt_logprobs=1))
    assert outcome(driver.generate(SHOTS, SCORING)) == cold(llama, SHOTS)


@pytest.mark.parametrize("length", [2, 16, 17, 18, 40])
def test_a_shorter_prompt_and_a_longer_one_match_to_the_token(llama, length):
    driver = fresh_engine(llama)
    driver.generate(SHOTS[:length], SCORING)
    longer = driver.generate(SHOTS[:60], SCORING)
    shorter = driver.generate(SHOTS[: length + 5], SCORING)
    assert (longer.cached, shorter.cached) == (length - 1, length + 4)
    assert outcome(longer) == cold(llama, SHOTS[:60])
    assert outcome(shorter) == cold(llama, SHOTS[: length + 5])


def test_salts_and_resets_keep_scores_apart(llama):
    driver = fresh_engine(llama)
    driver.generate(SHOTS, SCORING, cache_salt="a")
    # The pages are there, so only a lack of scores can make these miss.
    driver.generate(SHOTS, SAMPLED, cache_salt="b")
    assert driver.generate(SHOTS, SCORING, cache_salt="b").cached == 0
    driver.engine.reset_cache()
    assert driver.engine.scheduler.scores.bytes == 0
    driver.generate(SHOTS, SAMPLED, cache_salt="a")
    assert driver.generate(SHOTS, SCORING, cache_salt="a").cached == 0


def test_a_full_cache_keeps_the_start_of_the_latest_prompt(llama):
    driver = fresh_engine(llama)
    scores = driver.engine.scheduler.scores = ScoreCache(max_bytes=12_000)
    other = random_prompt(150, seed=9)
    driver.generate(other, SCORING)
    driver.generate(SHOTS, SCORING)
    answer = driver.generate(SHOTS, SCORING)
    assert 0 < answer.cached < 100 and scores.bytes <= 12_000
    assert outcome(answer) == cold(llama, SHOTS)
    assert driver.generate(other, SCORING).cached == 0


def test_a_caller_may_change_the_scores_that_it_was_given(llama):
    driver = fresh_engine(llama)
    for _ in range(2):
        driver.generate(SHOTS, SCORING).started.prompt_scores.logprobs[0] = math.inf
    assert outcome(driver.generate(SHOTS, SCORING)) == cold(llama, SHOTS)


def test_a_job_that_waits_for_scores_outlives_the_one_that_it_waits_for(llama):
    driver = fresh_engine(llama, step_tokens=256)
    first, second = (driver.submit(option, SCORING) for option in OPTIONS[:2])
    driver.step()
    assert list(driver.engine.scheduler.waiting) == [second]
    driver.engine.cancel(first)
    driver.finish()
    assert outcome(driver.answers[second]) == cold(llama, OPTIONS[1])


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_scores_know_images_by_content(vision_model, family):
    seer = vision_model(family)
    tokens, images = image_prompt(family, images=(0, 1))
    swapped = tuple(image_prompt(family, images=(0, 3))[1])
    driver = fresh_engine(seer)
    driver.generate(tokens, SCORING, images=tuple(images))
    answer = driver.generate(tokens, SCORING, images=swapped)
    # Recurrent state was not saved where the two part.
    assert answer.cached == (0 if family == "qwen3_5_moe" else swapped[1].start - 1)
    assert outcome(answer) == cold(seer, tokens, images=swapped)
