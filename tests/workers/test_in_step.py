"""Requests that put other servers' positions out of step, and faults that must stay contained."""

import gc
from dataclasses import replace

import psutil
import pytest

from instep_core.errors import ContextLengthError, EngineError, InvalidRequestError, PositionError
from instep_core.messages import Probe
from tests.support.engines import GREEDY, SAMPLED, SMALL_VOCAB, fresh_engine, random_prompt


def test_a_long_prompt_is_wholly_cached(llama):
    prompt = random_prompt(5594)
    driver = fresh_engine(llama, cache_tokens=8192)
    first = driver.generate(prompt, SAMPLED)
    computed = driver.engine.load().computed_tokens_total
    second = driver.generate(prompt, SAMPLED)
    assert (first.cached, second.cached) == (0, 5593)
    assert driver.engine.load().computed_tokens_total - computed == SAMPLED.max_tokens
    assert second.bits == first.bits


def test_memory_is_level_over_a_thousand_prompts(llama):
    driver = fresh_engine(llama, cache_tokens=1024)

    def generate(seeds):
        for seed in seeds:
            driver.generate(random_prompt(5 + seed % 30, seed), replace(SAMPLED, max_tokens=3))
            driver.forget_answers()
        gc.collect()

    generate(range(200))
    # The list of all objects is itself megabytes, which the allocator may keep. So none is made
    # between the two readings of memory.
    objects = len(gc.get_objects())
    resident = psutil.Process().memory_info().rss
    generate(range(200, 1200))
    later_resident = psutil.Process().memory_info().rss
    later_objects = len(gc.get_objects())
    assert driver.engine.load().pages_cached > 50
    assert later_objects - objects < 200
    assert later_resident - resident < 2 << 20


def test_the_cache_is_touched_only_when_used(llama):
    fresh_engine(llama)
    before = psutil.Process().memory_info().rss
    driver = fresh_engine(llama, cache_tokens=1_000_000)
    driver.generate(random_prompt(100))
    assert driver.engine.load().pages_total * 4096 > 200 << 20
    assert psutil.Process().memory_info().rss - before < 20 << 20


def test_mixed_prompts_that_nearly_fill_the_cache(model):
    prompts = [random_prompt(5 + seed // 2 * 37 % 230, seed // 2 % 7) for seed in range(40)]
    sampling = replace(SAMPLED, max_tokens=12)
    driver = fresh_engine(model, cache_tokens=256, max_running=4, step_tokens=64)
    answers = driver.generate_all(prompts, sampling)
    assert driver.engine.load().position_violations_total == 0
    assert any(answer.cached for answer in answers)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.bits == fresh_engine(model).generate(prompt, sampling).bits


def test_four_answers_grow_to_700_tokens_in_a_pool_of_1024(llama):
    sampling = replace(SAMPLED, max_tokens=680)
    prompts = [random_prompt(20, seed) for seed in range(4)]
    driver = fresh_engine(llama, cache_tokens=1024)
    answers = driver.generate_all(prompts, sampling)
    assert driver.engine.load().preemptions_total > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.bits == fresh_engine(llama).generate(prompt, sampling).bits


def test_an_answer_can_fill_the_whole_cache(model):
    driver = fresh_engine(model, cache_tokens=64)
    for _ in range(2):
        answer = driver.generate(random_prompt(57), replace(GREEDY, max_tokens=100))
        assert (len(answer.tokens), answer.finish) == (7, "length")


@pytest.mark.parametrize("steps", [0, 2, 12], ids=["queued", "prefilling", "decoding"])
def test_cancelling_gives_everything_back(model, steps):
    driver = fresh_engine(model)
    job_id = driver.submit(random_prompt(2000), replace(GREEDY, max_tokens=500))
    for _ in range(steps):
        driver.step()
    assert bool(driver.answers[job_id].tokens) == (steps == 12)
    assert (driver.engine.load().pages_in_use > 0) == (steps > 0)
    driver.engine.cancel(job_id)
    load, slots = driver.engine.load(), driver.engine.storage.slots
    assert (load.running, load.waiting, load.pages_in_use) == (0, 0, 0)
    assert not driver.engine.busy and not (slots and slots.held)


def test_a_stop_token_ends_the_answer(llama):
    whole = fresh_engine(llama).generate(random_prompt(9), SAMPLED).tokens
    stopping = replace(SAMPLED, stop_token_ids=frozenset({whole[5]}))
    answer = fresh_engine(llama).generate(random_prompt(9), stopping)
    assert (answer.tokens, answer.finish) == (whole[: whole.index(whole[5]) + 1], "stop")


def test_salts_share_nothing(model):
    driver, prompt = fresh_engine(model), random_prompt(40)
    answers = [driver.generate(prompt, cache_salt=salt) for salt in ("a", "b", "", "a")]
    assert [answer.cached for answer in answers] == [0, 0, 0, 39]


def test_a_reset_empties_the_cache_and_spares_running_jobs(model):
    driver, prompt = fresh_engine(model), random_prompt(40)
    running = driver.submit(prompt, SAMPLED)
    for _ in range(5):
        driver.step()
    assert driver.engine.cached_tokens(Probe(id="", prompt=prompt)) == 40
    driver.engine.reset_cache()
    assert driver.engine.load().pages_cached == driver.engine.load().snapshot_bytes == 0
    driver.finish()
    after = driver.generate(prompt, SAMPLED)
    assert after.cached == 0
    assert after.bits == driver.answers[running].bits


@pytest.mark.parametrize(
    ("prompt", "sampling", "kind", "words"),
    [
        ((), GREEDY, InvalidRequestError, "empty"),
        ((1, SMALL_VOCAB), GREEDY, InvalidRequestError, f"id {SMALL_VOCAB}"),
        ((-1, 1), GREEDY, InvalidRequestError, "id -1"),
        ((1,), replace(GREEDY, logit_bias=((999, 1.0),)), InvalidRequestError, "logit_bias"),
        ((1,) * 600, GREEDY, ContextLengthError, "600 tokens.*512"),
    ],
)
def test_a_bad_job_is_refused_alone(llama, prompt, sampling, kind, words):
    driver = fresh_engine(llama, max_context=512)
    bad, good = driver.submit(prompt, sampling), driver.submit(random_prompt(5))
    driver.finish()
    with pytest.raises(kind, match=words):
        raise driver.answers[bad].error
    assert driver.answers[good].finish == "length"


def test_a_failing_step_fails_only_its_cause_and_a_retry_succeeds(model, monkeypatch):
    prompts = [random_prompt(30, seed) for seed in range(3)]
    driver = fresh_engine(model)
    run = driver.engine.runner.run

    def fail_after_writing(plan, draws):
        picks = run(plan, draws)
        if any(span.seq == "job1" and span.start == 35 for span in plan):
            raise MemoryError("no room")
        return picks

    monkeypatch.setattr(driver.engine.runner, "run", fail_after_writing)
    answers = driver.generate_all(prompts, SAMPLED)
    assert isinstance(answers[1].error, EngineError) and "no room" in str(answers[1].error)
    answers[1] = driver.generate(prompts[1], SAMPLED)
    assert [a.bits for a in answers] == [
        fresh_engine(model).generate(prompt, SAMPLED).bits for prompt in prompts
    ]


def _share_last_page(span, engine):
    engine.storage.pages.keep(span.pages[0][-1], lambda: None)
    return span


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda s, _: replace(s, start=s.start + 1), r"\[21, 22\).*20 are stored"),
        (lambda s, _: replace(s, items=()), "empty"),
        (lambda s, _: replace(s, items=(SMALL_VOCAB,)), "not the ones stored"),
        (lambda s, _: replace(s, pages=((0, 0),)), "pages are not"),
        (lambda s, _: replace(s, outputs=range(3, 4)), r"logits at \[3, 4\)"),
        (lambda s, _: replace(s, state_read=3), "slots"),
        (_share_last_page, "shared"),
    ],
)
def test_a_breach_in_a_plan_fails_one_request_and_is_counted(llama, monkeypatch, damage, words):
    driver = fresh_engine(llama)
    victim, other = driver.submit(random_prompt(20)), driver.submit(random_prompt(20, seed=1))
    driver.step()
    scheduler = driver.engine.scheduler
    plan = scheduler.plan
    monkeypatch.setattr(
        scheduler,
        "plan",
        lambda **how: tuple(
            damage(s, driver.engine) if s.seq == victim else s for s in plan(**how)
        ),
    )
    driver.finish()
    with pytest.raises(PositionError, match=words):
        raise driver.answers[victim].error
    assert driver.engine.load().position_violations_total == 1
    assert driver.answers[other].bits == fresh_engine(llama).generate(random_prompt(20, 1)).bits


def test_sliding_layers_give_back_pages_behind_the_window(small_model):
    driver = fresh_engine(small_model("mistral"))
    driver.submit(random_prompt(1000))
    for _ in range(8):
        driver.step()
    assert driver.engine.load().pages_in_use <= 40 // 16 + 2


def test_a_sliding_model_serves_a_context_longer_than_its_cache(small_model, monkeypatch):
    model, prompt = small_model("mistral"), random_prompt(900)
    expected = fresh_engine(model).generate(prompt).bits
    # Just the pages for a window and a step.
    monkeypatch.setattr("instep_workers.hardware.host.free_memory", lambda: 2 * 8 * 12288)
    driver = fresh_engine(model, cache_tokens=None, step_tokens=48)
    assert driver.engine.load().pages_total == 8
    driver.generate(prompt[:300], replace(GREEDY, max_tokens=1))
    answer = driver.generate(prompt)
    assert answer.cached == 300
    assert answer.bits == expected


def test_a_failing_grammar_does_not_break_a_crowd_into_lone_steps(llama, monkeypatch):
    class Unusable:
        def allowed_after(self, answer):
            raise InvalidRequestError("too complex")

    driver, passes = fresh_engine(llama), []
    run = driver.engine.runner.run
    monkeypatch.setattr(driver.engine.runner, "run", lambda *step: passes.append(1) or run(*step))
    good = [driver.submit(random_prompt(3, seed)) for seed in range(63)]
    bad = driver.submit(random_prompt(3), constraint=Unusable())
    driver.step()
    assert isinstance(driver.answers[bad].error, InvalidRequestError)
    assert all(driver.answers[job_id].tokens for job_id in good)
    assert len(passes) == 6


def test_a_short_prompt_does_not_wait_for_a_long_one(model):
    driver, prompts = fresh_engine(model), (random_prompt(3000), random_prompt(5, seed=1))
    long = driver.submit(prompts[0])
    driver.step()
    short = driver.submit(prompts[1])
    for steps in range(1, 5):
        driver.step()
        assert (len(driver.answers[short].tokens), driver.answers[long].tokens) == (steps, [])
    driver.finish()
    for job_id, prompt in zip((long, short), prompts, strict=True):
        assert driver.answers[job_id].bits == fresh_engine(model).generate(prompt).bits
