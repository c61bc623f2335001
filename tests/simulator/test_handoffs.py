"""Where a router sends jobs and whose pages it names, with workers that follow a test's script."""

import asyncio
from dataclasses import replace

import pytest

from instep_core.kv_messages import Peer, SourceLoad, TierEvents
from instep_core.messages import (
    Ack,
    Cancel,
    Job,
    Load,
    Logprob,
    Probe,
    Progress,
    Report,
    ResetCache,
    Started,
    WorkerInfo,
)
from instep_core.prefixes import prefix_hashes
from instep_router.config import HAND_OVER_SECONDS
from instep_router.dispatch import directory
from tests.simulator import machines
from tests.simulator.machines import total
from tests.simulator.model import VOCAB_SIZE
from tests.simulator.stage import now, request, simulated
from tests.simulator.test_routing import text

LONG = text(2049, 0)


def make_router(files, **config):
    return machines.make_router(files, stall_timeout=600, **config)


def hashes(prompt):
    return tuple(hash_ for _, hash_ in prefix_hashes(prompt, (), ""))


class Scripted:
    """A link that keeps what it is sent, and reports what it is told to."""

    def __init__(self, router, name, **info):
        self.commands = []
        self.load = Load(sources=(SourceLoad(source="peer"),))
        self._reports = asyncio.Queue()
        self._reports.put_nowait(Report((), self.load))
        sizes = {"vocab_size": VOCAB_SIZE, "max_context": 8192, "cache_tokens": 10**6}
        info = {"pid": 0, "engine_id": "e", "threads": 1, "kernels": ""} | sizes | info
        router.pool.attach(name, WorkerInfo(**info), self)

    @property
    def jobs(self):
        return [command for command in self.commands if isinstance(command, Job)]

    def send(self, commands):
        self.commands += commands

    async def receive(self):
        return await self._reports.get()

    def disconnect(self):
        pass

    async def report(self, *progress, **fields):
        self._reports.put_nowait(Report(progress, self.load, **fields))
        await asyncio.sleep(0.001)

    async def make_token(self, job, offset=0):
        position = len(job.prompt) + len(job.generated) + offset
        token = {"tokens": (3,), "scores": (Logprob(-1.0),), "started": Started(0, 0)}
        await self.report(Progress(id=job.id, position=position, **token))


async def attach(router, *names):
    workers = [Scripted(router, name, prefill_only=name.startswith("p")) for name in names]
    await asyncio.sleep(0.001)
    return workers


@simulated
async def test_only_a_long_uncached_prompt_goes_to_a_prefill_worker(files):
    router = make_router(files)
    decoder, prefiller = await attach(router, "d", "p")
    await decoder.report(listed=hashes(LONG))
    await router.generate(request(text(1024, 1)))
    await router.generate(request(LONG + text(900, 2)))
    await router.generate(request(text(2000, 3), echo=True))
    assert not prefiller.commands and [job.peer for job in decoder.jobs] == [None] * 3

    turn = LONG + text(1100, 4)
    await router.generate(request(turn, n=3))
    (prefill,) = prefiller.jobs
    assert (prefill.prompt, prefill.sampling.max_tokens) == (tuple(turn), 0)
    assert prefill.peer == Peer("d")  # It has the earlier turn.
    assert [job.peer for job in decoder.jobs[3:]] == [Peer("p", computing=True)] * 3
    assert len(router.pool.ready()) == total([router], "workers_ready") == 1
    assert total([router], "prefill_workers_ready") == 1
    prefiller.load = replace(prefiller.load, running=1, waiting=2)
    await prefiller.report()
    assert (total([router], "prefill_requests"), total([router], "requests_running")) == (3, 0)


@simulated
async def test_a_prefix_that_is_only_awaited_is_not_computed_beside_its_prefill(files):
    router = make_router(files)
    first, second, _ = await attach(router, "d0", "d1", "p")
    for seed in (1, 2):
        await router.generate(request(LONG + text(20, seed)))
    assert [job.peer for job in first.jobs] == [Peer("p", computing=True)] * 2
    assert not second.jobs


@simulated
async def test_a_prefill_is_cancelled_with_its_request(files):
    router = make_router(files)
    _, prefiller = await attach(router, "d", "p")
    with await router.generate(request(LONG, n=2)):
        (prefill,) = prefiller.commands
    assert prefiller.commands == [prefill, Cancel(prefill.id)]
    handle = router.pool.workers["p"]
    assert router.idle and not (handle.prefills or handle.borrowers or handle.prefill)


@simulated
async def test_a_backed_up_prefill_worker_is_passed_over(files):
    router = make_router(files)
    decoder, prefiller = await attach(router, "d", "p")
    prefiller.load = replace(prefiller.load, waiting=9, uncomputed_tokens=20_000)
    await prefiller.report(other_jobs=9)
    await router.generate(request(LONG))
    assert not prefiller.jobs and decoder.jobs[0].peer is None
    assert total([router], "prefills_total", outcome="declined") == 1

    decoder.load = replace(decoder.load, prefill_tokens_per_second=100)
    prefiller.load = replace(prefiller.load, prefill_tokens_per_second=800)
    await decoder.report()
    await prefiller.report(other_jobs=9)
    await router.generate(request(text(2049, 1)))
    assert len(prefiller.jobs) == 1


@simulated
async def test_a_prompt_that_may_have_crashed_a_prefill_worker_gets_no_other(files):
    router = make_router(files)
    _, survivor, _, spared = await attach(router, "d0", "d1", "p0", "p1")
    await router.generate(request(LONG))
    router.pool.detach("p0")
    router.pool.detach("d0")
    await asyncio.sleep(1)
    assert [job.peer for job in survivor.jobs] == [None] and not spared.commands
    assert total([router], "prefills_total", outcome="failed") == 1


@simulated
async def test_prefill_workers_alone_serve_nothing(files):
    router = make_router(files)
    await attach(router, "p")
    assert not router.serving


@pytest.mark.parametrize("stranger", [{"engine_id": "other"}, {"block_scope": "other"}])
@simulated
async def test_no_pages_are_named_across_engines_or_layouts(files, stranger):
    router = make_router(files)
    holder = Scripted(router, "p", prefill_only=True, **stranger)
    (decoder,) = await attach(router, "d")
    await holder.report(listed=hashes(LONG))
    await router.generate(request(LONG))
    assert decoder.jobs[0].peer is None and not holder.commands


@pytest.mark.parametrize(("seconds", "fetches"), [(0.1, True), (9.0, False)])
@simulated
async def test_the_measured_rates_decide_between_going_and_fetching(files, seconds, fetches):
    router = make_router(files)
    busy, idle = await attach(router, "busy", "idle")
    measured = SourceLoad(source="peer", loaded_tokens_total=1000, load_seconds_total=seconds)
    idle.load = Load(sources=(measured,), prefill_tokens_per_second=100)
    await idle.report()
    await busy.report(tiers=(TierEvents("host", hashes(LONG)),), other_jobs=8)
    await router.generate(request(LONG))
    peers = [[job.peer for job in worker.jobs] for worker in (busy, idle)]
    assert peers == ([[], [Peer("busy")]] if fetches else [[None], []])


@simulated
async def test_the_directory_keeps_the_newest_of_each_tier_within_its_bound(files, monkeypatch):
    monkeypatch.setattr(directory, "MAX_TIER_ENTRIES", 100)
    router = make_router(files)
    first, second = await attach(router, "d0", "d1")
    await first.report(tiers=(TierEvents("disk", tuple(range(1000))),))
    await second.report(tiers=(TierEvents("disk", (*range(1000), *hashes(LONG))),))
    assert 90 < total([router], "directory_entries") <= 100
    await router.generate(request(LONG))
    assert [job.peer for job in second.jobs] == [None]

    await first.report(tiers=(TierEvents("disk", unlisted=tuple(range(1000))),))
    router.pool.detach("d1")
    assert not router.pool.dispatcher.policy.directory.holders["disk"]


@pytest.mark.parametrize("fetched", [True, False])
@simulated
async def test_a_draining_worker_stays_until_its_stream_goes_on_elsewhere(files, fetched):
    router = make_router(files)
    old, new = await attach(router, "old", "new")
    await router.generate(request(LONG))
    (job,) = old.jobs
    await old.make_token(job)
    began, draining = now(), asyncio.create_task(router.pool.drain("old", 0))
    await asyncio.sleep(1)
    _, cancel, barrier = old.commands
    assert cancel == Cancel(job.id) and isinstance(barrier, Probe) and not new.jobs

    await old.make_token(job, offset=1)
    await old.report(replies=(Ack(barrier.id),))
    (moved,) = new.jobs
    assert (moved.generated, moved.peer) == ((3, 3), Peer("old"))
    assert not draining.done()
    if fetched:
        await new.make_token(moved)
    await draining
    assert now() - began == pytest.approx(1 if fetched else HAND_OVER_SECONDS, abs=0.1)


@simulated
async def test_a_reset_reaches_prefill_and_draining_workers(files):
    router = make_router(files)
    workers = await attach(router, "d0", "d1", "p")
    await router.generate(request())
    await workers[0].make_token(workers[0].jobs[0])
    draining = asyncio.create_task(router.pool.drain("d0", 60))
    resetting = asyncio.create_task(router.reset_cache())
    await asyncio.sleep(0.001)
    for worker in workers:
        assert isinstance(worker.commands[-1], ResetCache)
        await worker.report(replies=(Ack(worker.commands[-1].id),))
    assert await resetting == 3
    draining.cancel()


@simulated
@pytest.mark.parametrize("lost_before", [True, False])
async def test_a_worker_that_was_out_of_reach_is_reset_before_its_next_job(files, lost_before):
    router = make_router(files)
    near, _ = await attach(router, "near", "far")

    def lose():
        router.pool._lose(router.pool.workers["far"], "closed", "A partition.")

    if lost_before:
        lose()
    resetting = asyncio.create_task(router.reset_cache())
    await asyncio.sleep(0.001)
    if not lost_before:
        lose()
    [reset] = near.commands
    await near.report(replies=(Ack(reset.id),))
    assert await resetting == 1

    near, far = await attach(router, "near", "far")
    assert (near.commands, far.commands) == ([], [reset])
    await far.report(replies=(Ack(reset.id),))
    [far] = await attach(router, "far")
    assert not far.commands


@simulated
async def test_a_reset_reaches_a_worker_that_is_handing_over_its_streams(files):
    router = make_router(files)
    old, new = await attach(router, "old", "new")
    await router.generate(request(LONG))
    await old.make_token(old.jobs[0])
    draining = asyncio.create_task(router.pool.drain("old", 0))
    await asyncio.sleep(1)
    assert router.pool.workers["old"].closing
    resetting = asyncio.create_task(router.reset_cache())
    await asyncio.sleep(0.001)
    for worker in (old, new):
        assert isinstance(worker.commands[-1], ResetCache)
        await worker.report(replies=(Ack(worker.commands[-1].id),))
    assert await resetting == 2
    draining.cancel()
