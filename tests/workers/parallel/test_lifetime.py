"""How a group starts, overlaps its stages, and ends."""

import os
import signal
import threading
from dataclasses import replace
from queue import SimpleQueue

import psutil
import pytest

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError, DeviceFaultError
from instep_workers.parallel.rendezvous import Rendezvous, call_leader
from instep_workers.parallel.stage import Stage
from instep_workers.startup.build import start_engine
from tests.support.engines import GREEDY, Driver, fresh_engine, random_prompt
from tests.support.ranks import PIPELINE, TENSOR
from tests.support.server import eventually

PROMPT = random_prompt(40)
DEADLINE = 120


def spawned(model, **layout):
    """An engine that starts its own ranks, their processes, and where it reports a loss."""
    config = EngineConfig(model=str(model), threads=1, cache_tokens=4096, **layout)
    losses = SimpleQueue()
    engine, _ = start_engine(config, on_lost=losses.put)
    return Driver(engine), engine.runner.leader.local_ranks.processes, losses


def test_a_rank_killed_between_steps_is_reported_at_once(llama):
    driver, (process,), losses = spawned(llama, **PIPELINE)
    try:
        assert driver.generate(PROMPT).bits == fresh_engine(llama).generate(PROMPT).bits
        assert losses.empty()
        process.kill()
        assert "Rank 1 (on 127.0.0.1) was lost" in str(losses.get(timeout=DEADLINE))
        with pytest.raises(DeviceFaultError, match=r"Rank 1 .* was lost"):
            driver.generate(PROMPT)
    finally:
        driver.engine.close()


def test_a_rank_killed_within_a_step_ends_the_step(llama):
    driver, (process,), _ = spawned(llama, **TENSOR)
    try:
        job = driver.submit(PROMPT)
        driver.step()
        os.kill(process.pid, signal.SIGSTOP)
        threading.Timer(0.3, process.kill).start()
        with pytest.raises(DeviceFaultError, match=r"Rank 1 .* was lost"):
            driver.step()
        # It is for the worker's replacement to finish.
        assert len(driver.answers[job].tokens) == 1 and driver.answers[job].error is None
    finally:
        driver.engine.close()


def test_a_step_that_fails_on_one_rank_ends_them_all(groups, llama, monkeypatch):
    driver = groups.engine(llama, **TENSOR, **PIPELINE)
    monkeypatch.setattr(Stage, "execute", lambda *_: 1 / 0)
    with pytest.raises(DeviceFaultError, match=r"Rank 0 .* failed: ZeroDivisionError") as caught:
        driver.generate(PROMPT)
    assert [str(error) for error in groups.close_engines()] == [str(caught.value)] * 3


def test_a_rank_that_never_answers_times_out(groups, llama, monkeypatch):
    config = EngineConfig(model=str(llama), threads=1, cache_tokens=256, **TENSOR)
    rendezvous = Rendezvous(step_timeout=0.5)
    groups.follow(config, 1, rendezvous.address)
    engine, _ = start_engine(config, rendezvous=rendezvous)
    monkeypatch.setattr(engine.runner.leader, "send", lambda *_: None)
    with pytest.raises(DeviceFaultError, match="Timed out waiting 500ms"):
        Driver(engine).generate(PROMPT)
    engine.close()
    assert len(groups.close_engines()) == 1


def test_stages_work_on_different_steps(groups, llama):
    driver = groups.engine(llama, step_tokens=16, **PIPELINE)
    for seed in range(4):
        driver.submit(random_prompt(40, seed))
    runner, ahead = driver.engine.runner, []
    while driver.engine.busy:
        driver.step()
        ahead.append(bool(runner.queued_commands))
    # The first stage has its next step before the last has run this one.
    assert sum(ahead) > 0.9 * len(ahead)


def test_a_job_cancelled_between_stages_leaves_a_sound_cache(groups, small_model):
    model = small_model("nemotron_h")
    driver = groups.engine(model, step_tokens=10, **PIPELINE)
    job = driver.submit(PROMPT)
    driver.step()
    assert driver.engine.runner.queued_commands
    driver.engine.cancel(job)
    again = driver.generate(PROMPT)
    assert again.cached == 10
    assert again.bits == fresh_engine(model).generate(PROMPT).bits


def test_closing_with_steps_in_flight_is_no_failure(groups, small_model):
    driver = groups.engine(small_model("qwen2"), step_tokens=8, pipeline_parallel=3)
    driver.submit(PROMPT)
    driver.step()
    assert driver.engine.runner.queued_commands
    assert groups.close_engines() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "/nowhere/model.gguf"}, "/nowhere/model.gguf"),
        ({"tensor_parallel": 1, "pipeline_parallel": 2}, "another version of instep, or another"),
    ],
)
def test_rank_0_reports_why_another_could_not_start(groups, llama, change, message):
    config, rendezvous = EngineConfig(model=str(llama), threads=1, **TENSOR), Rendezvous()
    groups.follow(replace(config, **change), 1, rendezvous.address)
    with pytest.raises(ConfigError, match=message):
        start_engine(config, rendezvous=rendezvous)
    assert len(groups.close_engines()) == 1


def test_a_rank_that_never_comes_is_named(llama):
    with pytest.raises(DeviceFaultError, match=r"Rank 1 did not join within 0.1 s"):
        start_engine(
            EngineConfig(model=str(llama), **TENSOR), rendezvous=Rendezvous(join_timeout=0.1)
        )


def test_an_impossible_layout_starts_no_process(llama, monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(ConfigError, match="--pipeline-parallel is 9"):
        start_engine(EngineConfig(model=str(llama), pipeline_parallel=9))


def test_only_a_rank_with_the_secret_joins():
    rendezvous, accepted = Rendezvous(), []
    waiting = threading.Thread(target=lambda: accepted.append(rendezvous.accept(DEADLINE)))
    waiting.start()
    with pytest.raises(DeviceFaultError, match="does not know the secret"):
        call_leader("wrong" + rendezvous.address)
    waiting.join()
    rendezvous.close()
    assert accepted == [None]


def test_ranks_listen_only_on_the_address_given(groups, llama):
    def listening():
        found = psutil.Process().net_connections()
        return {c.laddr for c in found if c.status == psutil.CONN_LISTEN}

    before = listening()
    driver = groups.engine(llama, host="127.0.0.2", **TENSOR)
    assert driver.generate(PROMPT, GREEDY).finish == "length"
    assert {address.ip for address in listening() - before} == {"127.0.0.2"}


def test_rank_0_sees_an_earlier_stage_compute_while_it_waits(groups, llama):
    driver = groups.engine(llama, **PIPELINE)
    runner = driver.engine.runner
    driver.generate(PROMPT)
    own = runner.backend.ops_run()
    eventually(lambda: driver.engine.ops_run() > own > 0)
