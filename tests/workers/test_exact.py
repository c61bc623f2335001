"""The same request and seed give the same bits as a cold, lone run, on every architecture."""

from dataclasses import replace
from functools import lru_cache

import pytest

from instep_kernels.cpu.backend import supported_isas
from tests.support.engines import GREEDY, SAMPLED, fresh_engine, random_prompt, score_bits

# Longer than a block of keys, and than any small model's window.
PROMPT = random_prompt(150)
both_modes = pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])


def cold(model, sampling, prompt=PROMPT, **settings):
    # The tests of ranks replace `fresh_engine`, so it is part of what a run is remembered by.
    return _cold(fresh_engine, model, sampling, prompt, **settings)


@lru_cache(64)
def _cold(start, model, sampling, prompt, **settings):
    answer = start(model, **settings).generate(prompt, sampling)
    assert answer.cached == 0
    return answer


@both_modes
@pytest.mark.parametrize(
    "precision",
    [{"dtype": "float32"}, {"dtype": "float16"}, {"dtype": "bfloat16"}, {"quantize": "q8_0"}],
    ids=lambda precision: next(iter(precision.values())),
)
def test_alone_cached_and_in_a_crowd(model, sampling, precision):
    expected = cold(model, sampling, **precision).bits
    driver = fresh_engine(model, **precision)
    others = [driver.submit(random_prompt(3 + 7 * i, seed=i + 1), SAMPLED) for i in range(15)]
    crowded = driver.submit(PROMPT, sampling)
    while not driver.answers[crowded].tokens:
        driver.step()
    assert driver.engine.load().running == len(others) + 1
    driver.finish()
    assert driver.answers[crowded].bits == expected

    again = driver.generate(PROMPT, sampling)
    assert again.cached == len(PROMPT) - 1
    assert again.bits == expected


@both_modes
@pytest.mark.parametrize("shared", [1, 16, 17, 47, 129])
def test_partial_cache_hit(model, sampling, shared):
    driver = fresh_engine(model)
    driver.generate((*PROMPT[:shared], *[0] * 20), sampling, message_ends=(shared,))
    warm = driver.generate(PROMPT, sampling)
    assert warm.cached == shared
    assert warm.bits == cold(model, sampling).bits


@both_modes
@pytest.mark.parametrize("chunk", [1, 7, 16, 33])
def test_any_chunk_size(model, sampling, chunk):
    driver = fresh_engine(model, step_tokens=chunk)
    answer = driver.generate(PROMPT, sampling)
    assert driver.engine.load().steps_total == -(-len(PROMPT) // chunk) + sampling.max_tokens - 1
    assert answer.bits == cold(model, sampling).bits


@both_modes
def test_preempted(model, sampling):
    sampling = replace(sampling, max_tokens=90)
    prompts = [random_prompt(5 + i, seed=i) for i in range(8)]
    driver = fresh_engine(model, cache_tokens=160)
    answers = driver.generate_all(prompts, sampling)
    assert driver.engine.load().preemptions_total > 0
    assert [a.bits for a in answers] == [cold(model, sampling, p).bits for p in prompts]


@both_modes
@pytest.mark.parametrize("threads", [2, 5])
def test_any_number_of_threads(model, sampling, threads):
    assert cold(model, sampling, threads=threads).bits == cold(model, sampling, threads=1).bits


@both_modes
@pytest.mark.parametrize("precision", [{}, {"quantize": "q8_0"}], ids=["float", "q8_0"])
@pytest.mark.parametrize("isa", [isa for isa in supported_isas() if isa != "portable"])
def test_each_instruction_set(model, sampling, precision, isa):
    portable = cold(model, sampling, isa="portable", **precision)
    assert cold(model, sampling, isa=isa, **precision).bits == portable.bits


@both_modes
def test_cancelled_in_mid_prefill_and_sent_again(model, sampling):
    driver = fresh_engine(model, step_tokens=50)
    job_id = driver.submit(PROMPT, sampling)
    driver.step()
    driver.engine.cancel(job_id)
    assert not driver.engine.busy and driver.engine.load().pages_in_use == 0
    again = driver.generate(PROMPT, sampling)
    assert again.cached == 50
    assert again.bits == cold(model, sampling).bits


@both_modes
def test_a_job_goes_on_elsewhere_from_its_tokens(model, sampling):
    whole = cold(model, sampling)
    rest = fresh_engine(model).generate(PROMPT, sampling, generated=tuple(whole.tokens[:10]))
    assert rest.tokens == whole.tokens[10:]
    assert score_bits(rest.scores) == score_bits(whole.scores[10:])


@both_modes
def test_echo_gives_the_answers_own_logprobs(model, sampling):
    driver = fresh_engine(model)
    answer = driver.generate(PROMPT, sampling)
    echo = replace(sampling, max_tokens=0, score_prompt=True)
    scores = driver.generate((*PROMPT, *answer.tokens), echo).started.prompt_scores
    assert len(scores) == len(PROMPT) + len(answer.tokens) - 1
    assert score_bits(scores[len(PROMPT) - 1 :]) == score_bits(answer.scores)


@both_modes
def test_a_second_turn_continues_from_the_answer(model, sampling):
    driver = fresh_engine(model)
    first = driver.generate(PROMPT, sampling)
    turn = (*PROMPT, *first.tokens, *random_prompt(9, seed=3))
    second = driver.generate(turn, sampling)
    # The last token of an answer is picked, but never computed.
    assert second.cached == len(PROMPT) + len(first.tokens) - 1
    assert second.bits == cold(model, sampling, turn).bits


def test_choices_differ_share_their_prompt_and_equal_their_lone_runs(model):
    driver = fresh_engine(model)
    ids = [driver.submit(PROMPT, SAMPLED, choice=choice) for choice in range(3)]
    driver.finish()
    answers = [driver.answers[job_id] for job_id in ids]
    assert [answer.cached for answer in answers] == [0, len(PROMPT) - 1, len(PROMPT) - 1]
    assert len({tuple(answer.tokens) for answer in answers}) == 3
    assert answers[2].bits == fresh_engine(model).generate(PROMPT, SAMPLED, choice=2).bits


SCORING = replace(SAMPLED, score_prompt=True)


def test_a_prompt_keeps_its_scores_when_preemption_loses_its_pages(model):
    prompt = random_prompt(90)
    expected = fresh_engine(model).generate(prompt, SCORING)
    driver = fresh_engine(model, step_tokens=2)
    scheduler = driver.engine.scheduler
    job_id = driver.submit(prompt, SCORING)
    for _ in range(20):
        driver.step()
    sequence = scheduler.remove(job_id, keep=False)
    assert len(sequence.prompt_scores) == 40
    scheduler.cache.clear()
    scheduler.add(sequence)
    driver.finish()
    answer = driver.answers[job_id]
    assert score_bits(answer.started.prompt_scores) == score_bits(expected.started.prompt_scores)
    assert answer.bits == expected.bits


def test_a_moved_job_can_score_its_prompt(llama):
    prompt = random_prompt(20)
    whole = fresh_engine(llama).generate(prompt, SCORING)
    rest = fresh_engine(llama).generate(prompt, SCORING, generated=tuple(whole.tokens[:5]))
    assert score_bits(rest.started.prompt_scores) == score_bits(whole.started.prompt_scores)
    assert rest.tokens == whole.tokens[5:]
