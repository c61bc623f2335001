"""The real worker's threads, around the simulator's toy model."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from instep_core.config import EngineConfig
from instep_core.messages import Job, LinkClosedError, Load, Progress
from instep_core.runtime.timers import AwakeClock
from instep_core.sampling import Sampling
from instep_workers import worker as worker_module
from instep_workers.engine.admission import Limits
from instep_workers.engine.engine import Engine
from instep_workers.service import report_buffer, router_links
from instep_workers.service.command_queue import StepOutput
from instep_workers.worker import Worker
from tests.simulator.model import VOCAB_SIZE, Layout, ToyModel, save_model_files

LEASE_SECONDS = 3600


@pytest.fixture
def model():
    return ToyModel(Layout(), pages=4000)


@pytest.fixture
def worker(model, monkeypatch, tmp_path):
    limits = Limits(vocab_size=VOCAB_SIZE, max_context=60000, step_tokens=64, max_running=8)
    engine = Engine(model, model.storage, limits)
    monkeypatch.setattr(worker_module, "start_engine", lambda *_, **__: (engine, limits))
    save_model_files(tmp_path)
    with closing(Worker(EngineConfig(model=str(tmp_path)), lease_seconds=LEASE_SECONDS)) as worker:
        yield worker


def job(id, tokens, **fields):
    return Job(id=id, prompt=(1, 2, 3), sampling=Sampling(seed=1, max_tokens=tokens), **fields)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_each_router_hears_only_its_own_jobs(worker, caplog):
    def ask(name):
        link, heard = worker.connect(), []
        worker.send(link, [job(name, 200, request_id=f"request-{name}")])
        while not (heard and heard[-1].finish):
            heard += worker.receive(link, 60).progress
        assert {progress.id for progress in heard} == {name}
        return [token for progress in heard for token in progress.tokens]

    caplog.set_level(logging.INFO, "instep_workers")
    with ThreadPoolExecutor(3) as threads:
        one, *others = threads.map(ask, "abc")

    assert len(one) == 200 and others == [one, one]
    assert sorted(r.request_id for r in caplog.records) == [f"request-{name}" for name in "abc"]


def test_a_jobs_unfetched_steps_travel_as_one(worker):
    link = worker.connect()
    worker.send(link, [job("a", 50)])
    wait_until(lambda: worker.load().steps_total == 50)

    [progress] = worker.receive(link, 60).progress
    assert (progress.position, len(progress.tokens), progress.finish) == (3, 50, "length")
    assert progress.started


def test_disconnecting_cancels_the_jobs_and_ends_the_link(worker):
    link = worker.connect()
    worker.send(link, [job("endless", 50000)])
    wait_until(lambda: worker.load().running)
    worker.disconnect(link)

    wait_until(lambda: not worker.load().running)
    assert worker.load().steps_total < 50000 and worker.load().pages_in_use == 0
    with pytest.raises(LinkClosedError):
        worker.receive(link, 60)
    with pytest.raises(LinkClosedError):
        worker.send(link, [job("late", 1)])


def test_a_stuck_step_shows_in_the_reports_and_idleness_does_not(worker, model):
    link, freed = worker.connect(), threading.Event()
    model.on_plan = lambda plan: freed.wait(60)
    assert worker.receive(link, 0.05).load.stalled_seconds == 0
    worker.send(link, [job("a", 1)])
    wait_until(lambda: worker.receive(link, 0.02).load.stalled_seconds > 0.1)

    freed.set()
    wait_until(lambda: worker.load().stalled_seconds == 0)
    assert worker.load().memory_bytes > 0


def test_a_first_token_waits_for_no_timer(worker, model, monkeypatch):
    monkeypatch.setattr(worker._links, "_join_seconds", 3600)
    monkeypatch.setattr(router_links, "LOAD_SECONDS", 3600)
    link, freed = worker.connect(), threading.Event()
    model.on_plan = lambda plan: plan[0].start == 0 or freed.wait()
    worker.receive(link, 0)
    worker.send(link, [job("a", 2)])
    try:
        with ThreadPoolExecutor(1) as threads:
            report = threads.submit(worker.receive, link, 90).result(60)
    finally:
        freed.set()
    assert [len(progress.tokens) for progress in report.progress] == [1]


@pytest.mark.parametrize(
    ("step_seconds", "join_seconds", "together"),
    [
        (0.03, report_buffer.JOIN_SECONDS, 1),
        (0.012, report_buffer.JOIN_SECONDS, 4),
        (0.003, report_buffer.BRIEF_JOIN_SECONDS, 1),
    ],
)
def test_a_token_waits_only_for_others_that_will_join_it(step_seconds, join_seconds, together):
    now, sizes = 0.0, []
    links = router_links.RouterLinks(Load(), 3600, lambda: now, join_seconds=join_seconds)
    link = links.connect()
    links.post(link, [job("a", 99)])
    links.take_commands()
    links.take_report(link)
    for position in range(12):
        now += step_seconds
        progress = Progress(id="a", position=position, tokens=(7,))
        links.publish(StepOutput([progress], [], Load(), {}, busy=True))
        if links.due(link) <= now:
            sizes += [len(each.tokens) for each in links.take_report(link).progress]
    assert sizes == [together] * (12 // together)


@pytest.fixture
def pause(monkeypatch):
    """Moves the worker's monotonic clock on, as if its process had been stopped."""
    lost = []
    clock = partial(AwakeClock, clock=lambda: time.monotonic() + sum(lost))
    monkeypatch.setattr(worker_module, "AwakeClock", clock)
    return lost.append


def test_a_workers_own_pause_ends_no_lease_and_is_no_stall(pause, worker, model):
    one, other, freed = worker.connect(), worker.connect(), threading.Event()
    model.on_plan = lambda plan: freed.wait(60)
    worker.send(other, [job("a", 1)])
    pause(100 * LEASE_SECONDS)
    try:
        assert 0 < worker.receive(one, 0).load.stalled_seconds < LEASE_SECONDS / 2
        worker.receive(other, 0)
    finally:
        freed.set()


def test_the_engines_ops_reach_the_reports(worker, model):
    link, freed = worker.connect(), threading.Event()
    model.on_plan = lambda plan: freed.wait(60)
    worker.send(link, [job("a", 1)])
    try:
        wait_until(lambda: worker.load().stalled_seconds > 0)
        model.ops_run = lambda: 1
        assert worker.load().stalled_seconds == 0
    finally:
        freed.set()
