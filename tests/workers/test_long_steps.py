"""A step that takes long is no stall for as long as its kernels get on."""

import pytest

from instep_core.messages import Cancel, Load
from instep_workers.service.command_queue import StepOutput
from instep_workers.service.router_links import MAX_EMPTY_STEPS, RouterLinks
from tests.support.engines import fresh_engine, random_prompt


class Busy:
    """A switchboard whose engine has work, with the clock and the count of ops in hand."""

    def __init__(self):
        self.now, self.ops = 0.0, 0
        self.links = RouterLinks(Load(), 1e9, lambda: self.now, lambda: self.ops)
        self.links.post(self.links.connect(), [Cancel("a")])
        self.links.take_commands()

    def stalled_after(self, seconds, ops):
        self.now += seconds
        self.ops += ops
        return self.links.load().stalled_seconds

    def end_step(self, computed_tokens_total):
        load = Load(computed_tokens_total=computed_tokens_total)
        self.links.publish(StepOutput([], [], load, {}, busy=True))


def test_a_stall_counts_from_the_last_op():
    worker = Busy()
    stalled = [worker.stalled_after(20, ops) for ops in (1, 1, 1, 0, 0, 1)]
    assert stalled == [0, 0, 0, 20, 40, 0]


def test_steps_that_run_and_never_commit_are_still_a_stall():
    worker = Busy()
    for _ in range(MAX_EMPTY_STEPS):
        assert worker.stalled_after(1, ops=1) == 0
        worker.end_step(0)
    assert worker.stalled_after(40, ops=1) == 40
    worker.end_step(1)
    assert worker.stalled_after(40, ops=1) == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_cpu_kernels_count_several_ops_in_one_step(small_model, family):
    driver = fresh_engine(small_model(family))
    driver.submit(random_prompt(20, 0))
    before = driver.engine.ops_run()
    driver.step()
    assert driver.engine.ops_run() - before > 10
