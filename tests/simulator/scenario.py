"""One seed's run: traffic under faults, then the checks."""

import asyncio
import logging
import random

from instep_core.messages import Probe
from instep_core.prefixes import prefix_hashes
from tests.simulator import clock
from tests.simulator.callers import Call, random_request
from tests.simulator.cluster import CONTEXT, FAULTS, Cluster
from tests.simulator.machines import SimLink, SimWorker, make_router
from tests.simulator.model import END_TOKEN, ToyModel

_CALLS = 9
_TRAFFIC_SECONDS = 1.0
_LONGEST_RUN_SECONDS = 500


def run_seed(seed, files):
    """Returns a count of what happened. A failure names the command that replays it."""
    logging.disable(logging.CRITICAL)
    try:
        return clock.run(_run(random.Random(seed), files))
    except Exception as error:
        raise AssertionError(
            f"Seed {seed} failed: {error!r}. Replay it with: python -m tests.simulator {seed}"
        ) from error
    finally:
        logging.disable(logging.NOTSET)


async def _run(chance, files):
    cluster = Cluster(chance, files)
    stems = [[chance.randrange(END_TOKEN) for _ in range(100)] for _ in range(2)]
    loop = asyncio.get_running_loop()
    for _ in range(chance.choice((0, 2, 4, 8))):
        loop.call_later(
            chance.random() * _TRAFFIC_SECONDS * chance.choice((1, 1, 6)),
            cluster.inject,
            chance.choice(("crash", *FAULTS)),
        )
    try:
        async with asyncio.timeout(_LONGEST_RUN_SECONDS):
            calls = await asyncio.gather(*(_call(cluster, stems) for _ in range(_CALLS)))
            await cluster.settle()
        assert not cluster.breaches, cluster.breaches
        _check_endings(cluster, calls)
        await _check_answers(cluster, calls, files)
        _check_leaks(cluster)
        _check_listings(cluster, calls)
        _check_metrics(cluster, calls)
    finally:
        await cluster.close()
    return _tally(cluster, calls)


async def _call(cluster, stems):
    chance = cluster.chance
    await asyncio.sleep(chance.random() * _TRAFFIC_SECONDS * chance.choice((0.1, 0.1, 1, 1, 5)))
    call = await Call(random_request(chance, stems)).make(
        lambda: chance.choice(cluster.routers),
        pause=chance.choice((0, 0, 0, 0, 3)),
        patience=chance.random() if chance.random() < 0.15 else None,
    )
    prompt = call.request.prompts[0]
    if not (prompt.images or call.poisonous):  # A later turn of this conversation.
        stems.append([*prompt.tokens, *call.answers[0].tokens])
    return call


def _check_endings(cluster, calls):
    """Only a vanished router, poison, or a fault while it ran alone may fail a request."""
    unlucky = {job for link in cluster.links if not link.lost_to_poison for job in link.alone}
    for call in calls:
        if call.poisonous:
            assert call.error or call.cancelled
        elif call.error and call.router in cluster.routers:
            assert "lost its worker 3 times" in str(call.error), call.error
            assert any(choice.job.id in unlucky for choice in call.generation.choices), call.error


async def _check_answers(cluster, calls, files):
    for weights in {worker.model.weights for worker in cluster.every_worker}:
        router = make_router(files)
        model = ToyModel(cluster.layout, 150, weights)
        worker = SimWorker("lone", model, step_tokens=CONTEXT, step_seconds=lambda _: 0.001)
        router.pool.attach(worker.id, worker.info, SimLink(worker))
        fingerprint = router.model("").fingerprint
        for call in calls:
            if call.generation.fingerprint == fingerprint and not call.poisonous:
                worker.engine.reset_cache()
                _compare(call, await Call(call.request).make(lambda router=router: router))
        await router.close()
        worker.kill()


def _compare(call, lone):
    assert lone.error is None, lone.error
    if call.cancelled or call.error:
        for answer, whole in zip(call.answers, lone.answers, strict=True):
            assert answer.begins(whole), (answer, whole)
        return
    assert call.answers == lone.answers, (call.answers, lone.answers)
    usage, lone_usage = call.generation.usage, lone.generation.usage
    assert usage.prompt_tokens == lone_usage.prompt_tokens
    assert usage.completion_tokens == sum(len(answer.tokens) for answer in lone.answers)


def _check_leaks(cluster):
    for worker in cluster.workers:
        load, storage = worker.engine.load(), worker.model.storage
        assert (load.running, load.waiting) == (0, 0), "A job outlived its request."
        for pool in filter(None, (storage.pages, storage.slots)):
            assert (pool.held, pool.leaked()) == (0, 0), "Pages or slots leaked."
        board, intake = worker.board, worker.intake
        assert not board.holds_jobs
        assert not intake.holds_jobs, "A job was never let go."
        assert len(board.buffers) == len(cluster.routers), "A link was never closed."
    for router in cluster.routers:
        assert router.idle, "A request was never let go."
        assert len(router.pool.statuses()) == len(router.pool.ready()) == len(cluster.workers)
        for handle in router.pool.admitting():
            assert not (handle.tickets or handle.prefill or handle.prefills or handle.borrowers)
            assert not (handle.queries or handle.other_jobs or handle.other_charge)


def _check_listings(cluster, calls):
    """Each router knows just what the workers list, and they list what they can serve."""
    listed = {
        worker.id: {name for tier, name in worker.board.listed if tier is None}
        for worker in cluster.workers
    }
    for router in cluster.routers:
        places = router.pool.dispatcher.policy.directory.holders
        assert not (places["computing"] or places["awaited"]), "A claim outlived its job."
        known = {(r.id, name) for name, holders in places["device"].items() for r in holders}
        wanted = {(id_, name) for id_, names in listed.items() for name in names}
        assert known == wanted, "A router lost track."
    if cluster.layout.recurrent:
        return  # Its snapshots fall between the prefix hashes.
    for worker in cluster.workers:
        for job in (call.generation.choices[0].job for call in calls):
            if job.images:
                continue
            for end, name in prefix_hashes(job.prompt, (), job.cache_salt):
                probe = Probe(id="", prompt=job.prompt[:end], cache_salt=job.cache_salt)
                served = worker.engine.cached_tokens(probe) == end
                assert served or name not in listed[worker.id], "A lost prefix stayed listed."


def _check_metrics(cluster, calls):
    def counted(name):
        registries = (router.metrics.registry for router in cluster.every_router)
        return sum(registry.get_sample_value(f"instep_{name}_total") for registry in registries)

    tokens = sum(call.generation.usage.completion_tokens for call in calls)
    assert counted("generated_tokens") == tokens
    assert counted("position_violations") == 0
    steps = sum(worker.engine.load().steps_total for worker in cluster.every_worker)
    undisturbed = (
        cluster.every_worker == cluster.workers and cluster.every_router == cluster.routers
    )
    # A report that is lost takes its counts with it, but nothing is ever counted twice.
    assert counted("steps") <= steps
    if undisturbed and len(cluster.links) == len(cluster.workers) * len(cluster.routers):
        assert counted("steps") == steps
    for worker in cluster.workers:
        counters = [r for r in cluster.routers if r.pool.workers[worker.id].counted]
        assert len(counters) == 1, "A worker is not in the gauges of exactly one router."


def _tally(cluster, calls):
    happened = cluster.happened
    for call in calls:
        happened["refusal"] += call.refusals
        happened["cancellation"] += call.cancelled
        happened["poison"] += call.poisonous
        happened["whole answer"] += not (call.cancelled or call.error)
        happened["move"] += len(call.generation.timeline.moves)
        happened["cached token"] += call.generation.usage.cached_tokens
        happened["accepted draft"] += call.generation.usage.accepted_drafts
    happened["run alone"] += sum(len(link.alone) for link in cluster.links)
    happened["preemption"] += sum(w.engine.load().preemptions_total for w in cluster.every_worker)
    return happened
