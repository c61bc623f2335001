"""A long prompt may not stall running streams, and loses nothing while there are none."""

import pytest

from instep_core.messages import Job
from instep_core.sampling import Sampling
from instep_kernels.sampling import SampledToken
from instep_workers.engine.admission import Limits
from instep_workers.engine.engine import Engine
from instep_workers.engine.model_runner import Runner
from tests.support.toy import ToyMemory

STEP_TOKENS = 256


class TimedRunner(Runner):
    """A row costs more the later its position, as attention does."""

    def __init__(self, row_seconds):
        self.row_seconds, self.now, self.steps = row_seconds, 0.0, []

    def run(self, plan, draws):
        positions = [at for span in plan for at in range(span.start, span.end)]
        seconds = sum(self.row_seconds * (1 + at / 2000) for at in positions)
        self.now += seconds
        self.steps.append(({span.seq: len(span.items) for span in plan}, seconds))
        return [SampledToken(1, 0.0, [])] * len(draws)


def steps_of_a_long_prompt(row_seconds, streams):
    runner = TimedRunner(row_seconds)
    limits = Limits(vocab_size=99, max_context=8192, step_tokens=STEP_TOKENS, max_running=8)
    engine = Engine(runner, ToyMemory(600, (None,)).storage, limits, clock=lambda: runner.now)
    for stream in range(streams):
        sampling = Sampling(seed=0, max_tokens=200)
        engine.submit(Job(id=f"stream {stream}", prompt=(stream,) * 40, sampling=sampling))
    engine.step()
    engine.submit(Job(id="long", prompt=(9,) * 4000, sampling=Sampling(seed=0, max_tokens=1)))
    while engine.busy:
        engine.step()
    return [(rows, seconds) for rows, seconds in runner.steps if "long" in rows]


def test_streams_get_a_token_about_four_times_a_second():
    steps = steps_of_a_long_prompt(row_seconds=0.002, streams=3)
    assert all(len(rows) == 4 for rows, _ in steps)
    assert all(0.2 < seconds < 0.3 for _, seconds in steps[:-1])


@pytest.mark.parametrize(("row_seconds", "streams"), [(0.002, 0), (0.0001, 3)])
def test_steps_stay_whole_without_streams_or_on_a_quick_device(row_seconds, streams):
    steps = steps_of_a_long_prompt(row_seconds, streams)
    assert {sum(rows.values()) for rows, _ in steps[:-1]} == {STEP_TOKENS}


def test_a_slow_model_still_takes_enough_rows_to_pay_for_reading_its_weights():
    steps = steps_of_a_long_prompt(row_seconds=0.1, streams=3)
    assert {rows["long"] for rows, _ in steps[:-1]} == {32}


def test_a_slow_model_gets_steps_of_five_seconds_even_with_no_streams():
    steps = steps_of_a_long_prompt(row_seconds=0.04, streams=0)
    assert steps[0][1] > 10  # Nothing was measured yet.
    assert all(4.5 < seconds < 5.5 for _, seconds in steps[1:-1])
