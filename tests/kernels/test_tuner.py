"""The choice among ways of fetching weights, on made-up times."""

import random
from statistics import mean

import pytest

from instep_kernels.cpu._native import Fetching
from instep_kernels.cpu.tuner import PrefetchTuners, Tuner


def serve(tuner, costs, steps, rows=lambda step: 1, seed=0):
    """The ways that were used, on a machine that drifts twofold and is often interrupted."""
    chance, used = random.Random(seed), []
    for step in range(steps):
        used.append(tuner.choose(rows(step)))
        drift, interruption = 1 + step % 500 / 500, 5 * (chance.random() < 0.1)
        tuner.record(costs[used[-1]] * drift * chance.uniform(0.95, 1.05) + interruption)
    return used


@pytest.mark.parametrize("fastest", "abc")
def test_the_fastest_way_soon_gets_nearly_every_step(fastest):
    used = serve(Tuner("abc"), dict.fromkeys("abc", 1.15) | {fastest: 1}, 3000)
    assert used[50:].count(fastest) > 0.98 * len(used[50:])


@pytest.mark.parametrize("order", ["abc", "acb", "cba"])
def test_a_way_that_doubles_the_time_is_hardly_tried(order):
    runs = [serve(Tuner(order), {"a": 1.2, "b": 2, "c": 1}, 3000, seed=seed) for seed in range(20)]
    assert mean(used[:128].count("b") for used in runs) <= 4
    assert mean(used.count("b") for used in runs) <= 10
    assert mean(used[:128].count("c") for used in runs) > 105


def test_two_disturbed_trials_do_not_shut_out_the_fastest_way():
    tuner, costs, used = Tuner("abc"), {"a": 1.25, "b": 1.3, "c": 1}, []
    for _ in range(200):
        used.append(way := tuner.choose(1))
        is_disturbed = way == "c" and used.count("c") <= 2
        tuner.record(costs[way] * (3 if is_disturbed else 1))
    assert used[100:].count("c") > 95


def test_it_follows_a_change_of_processor():
    tuner = Tuner("abc")
    serve(tuner, {"a": 1, "b": 1.2, "c": 1.2}, 20000)
    assert serve(tuner, {"a": 1.2, "b": 1.2, "c": 1}, 3000)[-500:].count("c") > 490


def test_unequal_steps_are_not_compared():
    used = serve(Tuner("abc"), {"a": 2, "b": 1, "c": 1}, 500, lambda step: 2 + step % 2)
    assert set(used) == {"a"}


@pytest.mark.parametrize(
    ("rows", "fastest", "larger"),
    [(1, Fetching.sparse, 2), (1, Fetching.sparse, 64), (4, Fetching.interleaved, 7)],
)
def test_larger_steps_do_not_unsettle_the_choice_for_smaller_ones(rows, fastest, larger):
    tuners, equal = PrefetchTuners(), dict.fromkeys(Fetching, 1)
    serve(tuners.for_step(larger), equal | {fastest: 1.2}, 5000, lambda step: larger)
    used = serve(tuners.for_step(rows), equal | {fastest: 0.8}, 150, lambda step: rows)
    assert used[50:].count(fastest) > 95
