"""The autoscaler, on a virtual clock, in front of a queue that its workers empty."""

import itertools
import random

import pytest

from instep_cluster.supervision.autoscale import GROW_AFTER, SHRINK_AFTER, Autoscaler
from instep_core.messages import Load

PACE = 1000
"""The tokens that one worker computes in a second."""
START_SECONDS = 40
HOUR = 3600


def sizes(demand, seconds, *, cached=lambda now: 0.0, fewest=1, most=8):
    """The number of workers at each second. `demand` and `cached` count in whole workers."""
    autoscaler = Autoscaler(fewest, most)
    ready_at, backlog, computed, seen = [0] * fewest, 0.0, [0.0] * most, []
    for now in range(seconds):
        ready = sum(at <= now for at in ready_at)
        # Admission refuses what would wait longer.
        backlog = min(backlog + demand(now) * PACE, 10 * ready * PACE)
        backlog -= (done := min(backlog, ready * PACE))
        for index in range(ready):
            computed[index] += done / ready
        loads = [
            Load(
                queue_seconds=backlog / (ready * PACE),
                pages_in_use=int(min(cached(now) / ready, 1) * 1000),
                pages_total=1000,
                computed_tokens_total=int(computed[index]),
            )
            if at <= now
            else None
            for index, at in enumerate(ready_at)
        ]
        wanted = autoscaler.decide(now, loads)
        ready_at = ready_at[:wanted] + [now + START_SECONDS] * (wanted - len(ready_at))
        seen.append(wanted)
    return seen


def steps(seen):
    return [size for size, _ in itertools.groupby(seen)]


def test_a_steady_queue_adds_a_worker_and_waits_for_it():
    seen = sizes(lambda now: 1.5, HOUR)
    assert steps(seen) == [1, 2]
    assert GROW_AFTER <= seen.index(2) <= 2 * GROW_AFTER


def test_a_burst_adds_none():
    assert steps(sizes(lambda now: 3.0 if now % 60 < 3 else 0.1, HOUR)) == [1]


def test_a_full_cache_adds_a_worker_that_stays_while_it_is_needed():
    seen = sizes(lambda now: 0.1, HOUR, cached=lambda now: 0.95 if now < HOUR / 2 else 0.2)
    assert steps(seen) == [1, 2, 1]
    assert seen[HOUR // 2] == 2


def test_it_keeps_to_its_bounds_and_shrinks_slowly():
    seen = sizes(lambda now: 50.0 if now < 600 else 0.0, HOUR, fewest=2, most=5)
    assert steps(seen) == [2, 3, 4, 5, 4, 3, 2]
    assert seen[600:].count(4) >= SHRINK_AFTER


@pytest.mark.parametrize("level", [0.9, 1.05, 1.3, 1.95, 2.1, 3.5, 4.2, 5.9])
def test_a_noisy_but_level_demand_never_makes_it_flap(level):
    noise = random.Random(0)
    changes = steps(sizes(lambda now: level * noise.uniform(0.5, 1.5), 4 * HOUR))
    top = changes.index(max(changes))
    assert changes[: top + 1] == sorted(changes[: top + 1])
    assert changes[top:] == sorted(changes[top:], reverse=True)
    assert level <= changes[-1] <= level / 0.6 + 1
