"""What must hold once a seed's traffic and faults are over."""

from instep_core.messages import Probe
from instep_core.prefixes import prefix_hashes
from instep_router.access.request_context import current_request
from instep_workers.engine.admission import Limits
from instep_workers.engine.engine import Engine
from tests.simulator.callers import Answer
from tests.simulator.cluster import CONTEXT
from tests.simulator.model import VOCAB_SIZE, NoRepeats, ToyModel


async def check_all(cluster, calls):
    cluster.check_tiers()
    assert not cluster.breaches, cluster.breaches
    _check_endings(cluster, calls)
    await _check_answers(cluster, calls)
    _check_leaks(cluster)
    if cluster.travel:
        _check_transfers(cluster)
    _check_listings(cluster, calls)
    _check_metrics(cluster, calls)


def _check_endings(cluster, calls):
    """Only a vanished router, poison, or a fault while it ran alone may fail a request."""
    unlucky = {job for link in cluster.links if not link.lost_to_poison for job in link.alone}
    for call in calls:
        if call.poisonous:
            assert call.error or call.cancelled
        elif call.error and call.router in cluster.routers:
            assert "lost its worker 3 times" in str(call.error), call.error
            assert any(choice.job.id in unlucky for choice in call.generation.choices), call.error


async def _check_answers(cluster, calls):
    router = cluster.routers[0]
    workers = {router._fingerprints.of(worker.info): worker for worker in cluster.every_worker}
    for call in calls:
        if call.poisonous:
            continue
        worker = workers[call.generation.fingerprint]
        choices = await router._builder.build("", call.request, [worker.info], current_request())
        _compare(call, [_run_alone(choice, cluster.layout, worker) for choice in choices])


def _run_alone(choice, layout, worker):
    """On a new engine with room to spare, and with nothing between it and the choice."""
    model = ToyModel(layout, 12 * len(layout.windows), worker.model.weights, max_running=1)
    limits = Limits(vocab_size=VOCAB_SIZE, max_context=CONTEXT, step_tokens=CONTEXT, max_running=1)
    engine, grammar = Engine(model, model.storage, limits, clock=float), choice.job.sampling.grammar
    engine.submit(choice.job, NoRepeats(int(grammar)) if grammar else None)
    while not choice.finish:
        assert engine.has_jobs
        for progress in engine.step():
            choice.advance(progress)
    answer = Answer()
    answer.add(choice.read())
    return answer


def _compare(call, lone):
    if call.cancelled or call.error:
        for answer, whole in zip(call.answers, lone, strict=True):
            assert answer.begins(whole), (answer, whole)
        return
    assert call.answers == lone, (call.answers, lone)
    usage = call.generation.usage
    assert usage.prompt_tokens == len(call.request.prompts[0].tokens)
    assert usage.completion_tokens == sum(len(answer.tokens) for answer in lone)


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
        assert len(router.pool.statuses()) == len(router.pool.workers) == len(cluster.workers)
        for handle in router.pool.workers.values():
            assert not handle.draining
            assert not (handle.tickets or handle.prefill or handle.prefills or handle.borrowers)
            assert not (handle.queries or handle.other_jobs or handle.other_charge)
            assert not handle.other_holdings


def _check_transfers(cluster):
    for worker in cluster.workers:
        loader, saver = worker.transfer.loader, worker.transfer._saver
        assert not (loader._waits or loader._followers or loader.loads), "A wait never ended."
        assert not (worker.copier.tasks or saver._taken), "A copy never ended."
        assert not worker.transfer.holdings.unusable, "A tier stayed closed after a reset."
        for store in worker.stores:
            listed = {name for tier, name in worker.board.listed if tier == store.tier}
            assert listed == store._index._references.keys(), "A tier's listing is out of date."


def _check_listings(cluster, calls):
    """Each router knows just what the workers list, and they list what they can serve."""
    wanted = {
        (worker.id, tier or "device", name)
        for worker in cluster.workers
        for tier, name in worker.board.listed
    }
    for router in cluster.routers:
        places = router.pool.dispatcher.policy.directory.holders
        assert not (places["computing"] or places["awaited"]), "A claim outlived its job."
        known = {
            (holder.id, place, name)
            for place, index in places.items()
            for name, holders in index.items()
            for holder in holders
        }
        assert known == wanted, "A router lost track."
    if cluster.layout.recurrent:
        return  # Its snapshots fall between the prefix hashes.
    probes = {
        name: Probe(id="", prompt=job.prompt[:end], cache_salt=job.cache_salt)
        for job in (call.generation.choices[0].job for call in calls)
        if not job.images
        for end, name in prefix_hashes(job.prompt, (), job.cache_salt)
    }
    for worker in cluster.workers:
        for tier, name in worker.board.listed:
            if tier is None and name in probes:
                table = worker.engine._new_table(probes[name])
                served = worker.engine.scheduler.cache.match(table, len(table)).prefix.length
                assert served == len(table), "A lost prefix stayed listed."


def _check_metrics(cluster, calls):
    def counted(name):
        counters = (getattr(router.metrics, name) for router in cluster.every_router)
        return sum(counter.collect()[0].samples[0].value for counter in counters)

    tokens = sum(call.generation.usage.completion_tokens for call in calls)
    assert counted("generated_tokens") == tokens
    assert counted("position_violations") == 0
    steps = sum(worker.engine.load().steps_total for worker in cluster.every_worker)
    undisturbed = (
        cluster.every_worker == cluster.workers and cluster.every_router == cluster.routers
    )
    # A report that is lost takes its counts with it, but nothing is ever counted twice.
    assert counted("_steps") <= steps
    if undisturbed and len(cluster.links) == len(cluster.workers) * len(cluster.routers):
        assert counted("_steps") == steps
    for worker in cluster.workers:
        counters = [r for r in cluster.routers if r.pool.workers[worker.id].counted]
        assert len(counters) == 1, "A worker is not in the gauges of exactly one router."
