import asyncio
from dataclasses import replace

import pytest

from instep_core.errors import OverloadedError
from instep_router.config import MAX_CHOICES
from instep_workers.service import command_queue, router_links
from tests.simulator.callers import Call
from tests.simulator.machines import make_router, total
from tests.simulator.stage import add_worker, now, request, simulated, start


async def admitted_of(router, count, **options):
    for admitted in range(count):
        try:
            await router.generate(request(max_tokens=900, **options))
        except OverloadedError:
            return admitted
    return count


@simulated
async def test_four_long_answers_share_a_small_cache_and_a_flood_is_refused_at_once(files):
    router = make_router(files)
    add_worker("small", router, pages=64, max_context=1000)
    prompts = [[seed] * 20 for seed in range(4)]
    lone = [await start(router, prompt, max_tokens=680) for prompt in prompts]
    together = [start(router, prompt, max_tokens=680) for prompt in prompts]
    await asyncio.sleep(1)
    began = now()

    assert 0 < await admitted_of(router, 100) < 100 and now() == began
    assert [(await call).answers for call in together] == [call.answers for call in lone]
    assert total([router], "preemptions_total") > 0


@simulated
async def test_priorities_have_different_shares_of_the_queue(files):
    router = make_router(files, max_jobs_per_worker=8)
    add_worker("only", router)
    admitted = [await admitted_of(router, 20, priority=priority) for priority in (1, 0, -1)]
    assert admitted == [6, 2, 2]
    assert total([router], "admission_usage_ratio") == 1.25


@simulated
async def test_routers_share_one_limit_and_the_hint_follows_the_wait(files):
    one, other = (make_router(files, max_jobs_per_worker=8) for _ in range(2))
    add_worker("only", one, other, max_running=1)
    assert await admitted_of(one, 5) == 5
    await asyncio.sleep(12)

    assert await admitted_of(other, 20) == 3
    with pytest.raises(OverloadedError, match="holds 8 choices") as refusal:
        await other.generate(request())
    wait = other.metrics.registry.get_sample_value("instep_queue_oldest_wait_seconds")
    assert wait == pytest.approx(12, abs=0.3)
    assert refusal.value.retry_after == pytest.approx(3, abs=0.1)


@simulated
async def test_neither_a_large_request_nor_a_low_priority_starves(files):
    router = make_router(files, max_queued_caches=1)
    add_worker("only", router, pages=64, max_context=1000, max_running=2)

    async def keep_asking():
        while True:
            await start(router, max_tokens=20, priority=-1)

    crowd = [asyncio.create_task(keep_asking()) for _ in range(8)]
    await asyncio.sleep(1)
    call = await start(router, [4] * 900, max_tokens=20, priority=1)

    assert (call.refusals, call.answers[0].finish) == (0, "length")
    assert 20 < now() < 25  # Two levels of priority are worth 20 seconds of waiting.
    for task in crowd:
        task.cancel()


@simulated
async def test_a_slow_reader_holds_neither_pages_nor_the_queue(files):
    router = make_router(files, max_queued_caches=0.01)
    worker = add_worker("only", router)
    slow = start(router, pause=500)
    await asyncio.sleep(5)

    assert worker.engine.load().pages_in_use == 0
    quick = await start(router)
    assert quick.refusals == 0 and not slow.done()
    assert (await slow).answers == quick.answers


@simulated
async def test_a_workers_own_queues_are_bounded(files, monkeypatch):
    monkeypatch.setattr(command_queue, "MAX_JOBS", 2)
    monkeypatch.setattr(router_links, "MAX_UNREAD", 30)
    deaf, other = make_router(files), make_router(files)
    worker = add_worker("only", deaf, other, lease_seconds=1000)
    start(deaf, max_tokens=900, n=2)
    await asyncio.sleep(0.1)
    assert "holds 2 choices" in str((await start(other)).error)

    worker.routes[deaf].clear()
    await asyncio.sleep(1)
    assert worker.engine.load().running == 0


@simulated
async def test_the_smallest_queue_takes_the_largest_request(files):
    router = make_router(files, max_jobs_per_worker=1, replacement_timeout=0)
    add_worker("only", router)
    one = request(max_tokens=1)
    call = await Call(replace(one, prompts=one.prompts * MAX_CHOICES)).make(lambda: router)
    assert [answer.finish for answer in call.answers] == ["length"] * MAX_CHOICES
