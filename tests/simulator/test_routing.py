import asyncio
import random
from collections import Counter

import pytest

from tests.simulator.machines import make_router
from tests.simulator.model import END_TOKEN, Layout
from tests.simulator.stage import add_worker, link, simulated, start, workers_of


def text(length, seed):
    return random.Random(seed).choices(range(END_TOKEN), k=length)


async def worker_for(router, prompt, **options):
    return workers_of(await start(router, prompt, max_tokens=2, **options))[0]


@pytest.mark.parametrize("layout", [Layout(), Layout((None, 33)), Layout(recurrent=True)])
@simulated
async def test_a_later_turn_finds_its_cache_through_any_router(files, layout):
    one, other = make_router(files), make_router(files)
    for number in range(4):
        add_worker(f"w{number}", one, other, layout=layout)
    homes = {seed: await worker_for(one, text(300, seed)) for seed in range(4)}
    await asyncio.sleep(0.1)

    assert len(set(homes.values())) == 4
    for seed in (2, 0, 3, 1):
        call = await start(other, text(300, seed) + text(40, 9), max_tokens=2)
        assert workers_of(call) == [homes[seed]]
        assert call.generation.usage.cached_tokens >= 299


@simulated
async def test_a_new_link_learns_the_whole_cache(files):
    router = make_router(files)
    workers = [add_worker(f"w{number}", router) for number in range(3)]
    homes = [await worker_for(router, text(300, seed)) for seed in range(3)]
    for worker in workers:
        link(router, worker)
    await asyncio.sleep(0.1)

    assert [await worker_for(router, text(300, seed)) for seed in (2, 1, 0)] == homes[::-1]


@pytest.mark.parametrize("loss", ["eviction", "snapshot", "reset"])
@simulated
async def test_a_prefix_that_is_lost_draws_nothing(files, loss):
    router = make_router(files)
    layout, pages = Layout(recurrent=loss == "snapshot"), 30 if loss == "eviction" else 400
    add_worker("forgetful", router, layout=layout, pages=pages, max_context=400)
    await worker_for(router, text(300, 0))
    if loss == "reset":
        await router.reset_cache()
    else:
        for seed in range(1, 5):
            await worker_for(router, text(300, seed))
    add_worker("empty", router, layout=layout)
    await asyncio.sleep(0.1)

    assert await worker_for(router, text(300, 0)) == "empty"


@simulated
async def test_a_shared_beginning_piles_nothing_onto_one_worker(files):
    routers = [make_router(files), make_router(files)]
    for number in range(4):
        add_worker(f"w{number}", *routers, step_seconds=lambda _: 0.25)
    await worker_for(routers[0], text(128, 0))
    calls = []
    for seed in range(1, 25):
        calls.append(start(routers[seed % 2], text(128, 0) + text(30, seed), max_tokens=40))
        await asyncio.sleep(0.3)

    shares = Counter([workers_of(await call)[0] for call in calls])
    assert sorted(shares.values()) == [6, 6, 6, 6]


@simulated
async def test_round_robin_takes_turns_whatever_is_cached(files):
    router = make_router(files, routing="round-robin")
    for number in range(3):
        add_worker(f"w{number}", router)
    assert [await worker_for(router, text(300, 0)) for _ in range(6)] == ["w0", "w1", "w2"] * 2
