"""Priority decides who goes first and who is preempted, and starves nobody."""

from dataclasses import replace

from instep_workers.engine.engine import Engine
from tests.support.engines import GREEDY, Driver, fresh_engine, random_prompt

SHORT = replace(GREEDY, max_tokens=2)


def order_of_endings(driver):
    ended = {}
    while driver.engine.busy:
        driver.step()
        ended |= {job_id: None for job_id, answer in driver.answers.items() if answer.finish}
    return list(ended)


def test_lower_goes_first_and_equals_keep_their_order(llama):
    driver = fresh_engine(llama, max_running=1)
    ids = [
        driver.submit(random_prompt(5, seed), SHORT, priority=priority)
        for seed, priority in enumerate((50, 0, -50, 0))
    ]
    assert order_of_endings(driver) == [ids[2], ids[1], ids[3], ids[0]]


def test_a_stream_of_urgent_jobs_delays_another_by_ten_seconds_a_level(llama):
    built, now = fresh_engine(llama, max_running=1).engine, 0
    driver = Driver(Engine(built.runner, built.storage, built.limits, clock=lambda: now))
    patient = driver.answers[driver.submit(random_prompt(5), SHORT, priority=2)]
    while not patient.finish:
        driver.submit(random_prompt(5, seed=now), SHORT)
        driver.step()
        driver.step()
        now += 1
        assert now <= 21
    assert now == 21


def test_an_urgent_latecomer_is_not_the_one_preempted(llama):
    driver = fresh_engine(llama, cache_tokens=128)
    growing = replace(GREEDY, max_tokens=90)
    early = driver.submit(random_prompt(10), growing, priority=50)
    driver.step()
    late = driver.submit(random_prompt(10, seed=1), growing)
    assert order_of_endings(driver) == [late, early]
    assert driver.engine.load().preemptions_total > 0
