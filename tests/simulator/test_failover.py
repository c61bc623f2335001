import asyncio

import pytest

from tests.simulator.machines import STALL_SECONDS, make_router, total
from tests.simulator.model import POISON_TOKEN
from tests.simulator.stage import add_worker, link, now, simulated, start, workers_of


@pytest.mark.parametrize("fault", ["crash", "freeze", "stall", "partition"])
@simulated
async def test_a_stream_moves_in_time_and_is_unchanged(files, fault):
    router, losses = make_router(files), []
    router.pool.on_lost = lambda *loss: losses.append((*loss, now()))
    first = add_worker("first", router)
    whole = await start(router, n=2, sampling={"frequency_penalty": 1})
    running = start(router, n=2, sampling={"frequency_penalty": 1})
    await asyncio.sleep(1)
    add_worker("stranger", router, weights=1)
    add_worker("spare", router)
    gates = {"freeze": first.thawed, "stall": first.stepping, "partition": first.routes[router]}
    began = now()
    first.kill() if fault == "crash" else gates[fault].clear()

    call = await running
    assert call.answers == whole.answers
    assert call.generation.usage.completion_tokens == 200
    assert workers_of(call) == ["first", "spare"]
    reason = "crash" if fault == "crash" else "stall"
    [(worker_id, loss, noticed)] = losses
    assert (worker_id, loss) == ("first", reason)
    assert noticed - began == pytest.approx(0 if fault == "crash" else STALL_SECONDS, abs=0.5)
    assert total([router], "failovers_total", reason=reason) == 2
    assert total([router], "failover_pause_seconds_count") == 2
    assert total([router], "workers", state="lost") == 1


@simulated
async def test_a_healed_worker_adds_nothing_twice_even_when_the_stream_returns(files):
    router = make_router(files)
    worker = add_worker("only", router, lease_seconds=1000)
    whole = await start(router, max_tokens=600)
    running = start(router, max_tokens=600)
    await asyncio.sleep(1)
    old_route = worker.routes[router]
    old_route.clear()
    await asyncio.sleep(STALL_SECONDS + 1)
    assert not router.serving and worker.engine.load().running == 1

    worker.routes[router] = asyncio.Event()
    worker.routes[router].set()
    link(router, worker)
    await asyncio.sleep(1)
    old_route.set()  # The old link's disconnection arrives only now.
    assert (await running).answers == whole.answers


@simulated
async def test_a_vanished_routers_jobs_are_cancelled_and_the_others_go_on(files):
    gone, other = make_router(files), make_router(files)
    worker = add_worker("shared", gone, other)
    start(gone, max_tokens=1000)
    running = start(other, max_tokens=1000)
    await asyncio.sleep(1)
    worker.routes[gone].clear()
    assert worker.engine.load().running == 2
    await asyncio.sleep(STALL_SECONDS + 0.5)

    assert worker.engine.load().running == 1
    assert len((await running).answers[0].tokens) == 1000


async def keep_replacing(router):
    for number in range(100):
        worker = add_worker(f"w{number}", router)
        await worker.died.wait()
        await asyncio.sleep(0.5)


@simulated
async def test_only_the_request_that_crashes_workers_fails(files):
    router = make_router(files)
    supervisor = asyncio.create_task(keep_replacing(router))
    wholes = [await start(router, seed=seed) for seed in range(4)]
    innocent = [start(router, seed=seed) for seed in range(2)]
    await asyncio.sleep(0.3)
    poison = start(router, [1, POISON_TOKEN])
    innocent += [start(router, seed=seed) for seed in range(2, 4)]

    assert "lost its worker 3 times" in str((await poison).error)
    assert workers_of(await poison) == ["w0", "w1", "w2"]
    assert [(await call).answers for call in innocent] == [whole.answers for whole in wholes]
    assert total([router], "isolated_requests_total") == 5
    supervisor.cancel()


@pytest.mark.parametrize("fault", ["crash", "stall", "partition"])
@simulated
async def test_a_machine_that_is_lost_with_several_workers_counts_once(files, fault):
    router = make_router(files)
    machine = [add_worker(f"w{number}", router) for number in range(4)]
    wholes = [await start(router, seed=seed) for seed in range(8)]
    running = [start(router, seed=seed) for seed in range(8)]
    await asyncio.sleep(0.5)
    for worker in machine:
        gates = {"stall": worker.stepping, "partition": worker.routes[router]}
        worker.kill() if fault == "crash" else gates[fault].clear()
        await asyncio.sleep(0.07)
    await asyncio.sleep(STALL_SECONDS + 2)
    add_worker("spare", router)

    assert [(await call).answers for call in running] == [whole.answers for whole in wholes]
    assert total([router], "isolated_requests_total") == 0
    assert total([router], "failovers_total") == 8


@simulated
async def test_a_silent_worker_gets_no_requests_until_it_speaks(files):
    router = make_router(files)
    worker = add_worker("only", router, lease_seconds=1000)
    await asyncio.sleep(0.1)
    worker.routes[router].clear()
    await asyncio.sleep(0.7 * STALL_SECONDS)
    waiting = start(router, max_tokens=1)
    await asyncio.sleep(0.01)
    assert len(router.pool.dispatcher.stranded) == 1

    worker.routes[router].set()
    healed = now()
    assert workers_of(await waiting) == ["only"]
    assert now() - healed < 0.1


@simulated
async def test_a_worker_that_keeps_coming_back_counts_once(files):
    router = make_router(files)
    worker = add_worker("only", router)
    whole = await start(router)
    running = start(router)
    for _ in range(4):
        await asyncio.sleep(0.2)
        router.pool.detach("only", crashed=True)
        link(router, worker)

    assert (await running).answers == whole.answers
    assert total([router], "failovers_total") == 4
    assert total([router], "isolated_requests_total") == 0


@simulated
async def test_a_suspect_is_not_blamed_for_what_runs_before_its_ending_is_heard(files):
    router = make_router(files)
    worker = add_worker("w0", router)
    suspect = start(router, max_tokens=60)
    for name in ("w1", "w2"):
        await asyncio.sleep(0.35)
        worker.kill()
        worker = add_worker(name, router)
    await asyncio.sleep(0.35)
    start(router, [POISON_TOKEN])
    await asyncio.sleep(0.05)
    worker.routes[router].clear()
    await asyncio.sleep(2)
    assert not (worker.dead or worker.engine.busy)

    worker.routes[router].set()
    assert (await suspect).answers[0].finish == "length"
    await worker.died.wait()


@simulated
async def test_suspects_take_at_most_half_of_the_workers(files):
    router = make_router(files)
    worker = add_worker("first", router)
    suspects = [start(router, seed=seed) for seed in range(6)]
    await asyncio.sleep(0.2)
    worker.kill()
    worker = add_worker("second", router)
    await asyncio.sleep(0.5)
    for number in range(4):
        add_worker(f"w{number}", router)
    worker.kill()
    await asyncio.sleep(0.5)

    fresh = await start(router, max_tokens=5)
    taken = {workers_of(await suspect)[-1] for suspect in suspects}
    assert len(taken) == 2 and workers_of(fresh)[0] not in taken


@simulated
async def test_drains_never_count_against_a_request(files):
    router = make_router(files)
    add_worker("w0", router)
    running = start(router, max_tokens=500)
    for number in range(5):
        await asyncio.sleep(0.5)
        await router.pool.drain(f"w{number}", 0.1)
        add_worker(f"w{number + 1}", router)

    assert (await running).answers == (await start(router, max_tokens=500)).answers
    assert total([router], "failovers_total", reason="drain") == 5
    assert total([router], "isolated_requests_total") == 0


@simulated
async def test_a_drain_stops_admission_moves_the_queue_and_lets_the_running_finish(files):
    router = make_router(files)
    add_worker("leaving", router, max_running=1)
    running, queued = start(router), start(router, seed=1)
    await asyncio.sleep(0.5)
    add_worker("staying", router)
    drained = asyncio.create_task(router.pool.drain("leaving", 60))
    later = await start(router, max_tokens=1)

    assert [status.state for status in router.cluster()] == ["draining", "ready"]
    assert workers_of(later) == ["staying"]
    assert workers_of(await running) == ["leaving"]
    assert workers_of(await queued) == ["leaving", "staying"]
    await drained
    assert now() < 5 and [status.id for status in router.cluster()] == ["staying"]


@simulated
async def test_a_replacement_with_a_shorter_context_goes_as_far_as_it_can(files):
    router = make_router(files)
    first = add_worker("first", router)
    whole = await start(router, max_tokens=300)
    running = start(router, max_tokens=300)
    await asyncio.sleep(0.5)
    first.kill()
    add_worker("shorter", router, max_context=200)
    await asyncio.sleep(60)
    assert not running.done()
    assert total([router], "generated_tokens_total") == 300 + 200 - 3

    add_worker("longer", router)
    assert (await running).answers == whole.answers
    assert workers_of(await running) == ["first", "shorter", "longer"]


@pytest.mark.parametrize(("starting", "patience"), [(False, 120), (True, 600)])
@simulated
async def test_a_stream_waits_longer_for_a_replacement_that_is_loading(files, starting, patience):
    router = make_router(files, replacement_timeout=120)
    worker = add_worker("only", router)
    running = start(router)
    await asyncio.sleep(0.5)
    worker.kill()
    if starting:
        router.pool.expect("replacement")

    assert f"within {patience} seconds" in str((await running).error)
    assert now() == pytest.approx(patience, abs=1)
    assert not router.pool.dispatcher.stranded


@simulated
async def test_a_moved_stream_keeps_its_place_before_later_requests(files):
    router = make_router(files)
    first = add_worker("first", router, max_running=1)
    stream = start(router)
    await asyncio.sleep(0.2)
    add_worker("spare", router, max_running=1)
    later = [start(router, seed=seed) for seed in range(8)]
    await asyncio.sleep(0.5)
    first.kill()

    await stream
    assert sum(call.done() for call in later) == 1
