import asyncio
import math

import pytest

from instep_core.runtime.timers import AwakeClock, Countdown, awake_sleep, awake_timeout
from tests.simulator.clock import run


def test_a_gap_between_readings_counts_only_up_to_the_longest():
    clock = AwakeClock(2, iter([100, 101, 103, 1000, 1001]).__next__)
    assert [clock() for _ in range(4)] == [101, 103, 105, 106]


async def count_down(seconds):
    Countdown(seconds, (done := asyncio.Event()).set)
    await done.wait()


async def time_out(seconds):
    with pytest.raises(TimeoutError):
        async with awake_timeout(seconds):
            await asyncio.Event().wait()


@pytest.mark.parametrize("wait", [count_down, time_out, awake_sleep])
@pytest.mark.parametrize(
    ("seconds", "pause", "end"), [(0, 0, 0), (30, 0, 30), (30, 999, 1000 + 27)]
)
def test_a_pause_uses_up_at_most_a_tenth_of_a_wait(wait, seconds, pause, end):
    async def scenario():
        loop = asyncio.get_running_loop()

        def be_paused():
            loop._selector.now += pause

        loop.call_later(1, be_paused)
        await wait(seconds)
        return loop.time()

    assert run(scenario()) == end


def test_a_cancelled_or_endless_countdown_never_ends():
    async def scenario():
        ended = []
        Countdown(math.inf, ended.append, "endless")
        Countdown(10, ended.append, "kept")
        cancelled = Countdown(10, ended.append, "cancelled")
        async with awake_timeout(10):
            await asyncio.sleep(5)
        cancelled.cancel()
        await asyncio.sleep(1000)
        return ended

    assert run(scenario()) == ["kept"]
