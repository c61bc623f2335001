"""A seed's cluster, and the supervisor that mends it."""

import asyncio
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count

from instep_workers.kv_cache.storage import peak_pages
from tests.simulator.copies import Mishaps
from tests.simulator.machines import SimLink, SimWorker, make_router, opened, toy_metrics
from tests.simulator.memory import Ledger
from tests.simulator.model import Layout, ToyModel
from tests.simulator.stores import Disk
from tests.simulator.tiered import TieredWorker

CONTEXT = 160
LAYOUTS = (
    Layout(),
    Layout((20,)),
    Layout((None, 5, 33)),
    Layout((33, None, 33)),
    Layout(recurrent=True),
    Layout((None, 20), recurrent=True),
)
_REPORT_SECONDS = 0.4
# For one block, for a prompt or two, and for all.
_TIER_BYTES = (1800, 6000, 10**6, 10**6)


@dataclass(frozen=True, kw_only=True)
class Size:
    """How much a seed does. It draws from each tuple."""

    routers: tuple
    workers: tuple
    prefill_workers: tuple
    travel: tuple
    """Whether workers have tiers and peers."""
    real_metrics: bool
    stall_seconds: float
    """Heartbeats follow it, so a long one makes idle time cheap."""
    step_tokens: tuple
    callers: tuple
    turns: tuple
    """Each caller's requests, one after another."""
    stems: int
    choices: tuple
    answer_tokens: tuple
    faults: tuple
    """Those at random times."""
    aimed_faults: tuple
    """Those that wait for a copy or a stream."""


class Cluster:
    def __init__(self, chance, files, size):
        self.chance = chance
        self.layout = chance.choice(LAYOUTS)
        self.workers = []
        self.every_worker = []
        self.links = []
        self.happened = Counter()
        self.breaches = []
        self._names = map("worker-{}".format, count())
        self._routes = defaultdict(opened)
        self._tasks = []
        self._leaving = set()
        self._size = size
        self._leases_broken = False
        self.travel = chance.choice(size.travel)
        self.ledger = Ledger(self.breaches)
        self.mishaps = Mishaps(chance, self.happened, chance.choice((0, 0.05, 0.2)))
        has_disk = self.travel and chance.random() < 0.6
        self.disk = Disk(chance.choice(_TIER_BYTES)) if has_disk else None
        config = {
            "routing": chance.choice(("cache-aware", "cache-aware", "round-robin")),
            "max_jobs_per_worker": chance.choice((3, 512, 512)),
            "stall_timeout": size.stall_seconds,
            "prefill_threshold": chance.choice((8, 70)),
        }
        routers = chance.choice(size.routers)
        with nullcontext() if size.real_metrics else toy_metrics():
            self.routers = [make_router(files, **config) for _ in range(routers)]
        self.every_router = list(self.routers)
        for router in self.routers:
            router.pool.on_lost = partial(self._on_lost, router)
        prefillers = chance.choice(size.prefill_workers) if self.travel else 0
        for prefill_only in [False] * chance.choice(size.workers) + [True] * prefillers:
            self._start_worker(chance.choice((0, 0, 0, 0, 0, 7)), prefill_only)

    def find(self, worker_id):
        return next(worker for worker in self.every_worker if worker.id == worker_id)

    def copy_began(self, worker, task):
        pass

    async def settle(self):
        """Until every fault is over, and every lease that it broke has run out."""
        was_quiet = False
        while True:
            while self._tasks:
                await self._tasks.pop()
                was_quiet = False
            for worker in self.workers if self.travel else ():
                worker.poll_tiers()
            hung, self._leases_broken = self._leases_broken, False
            await asyncio.sleep(self._size.stall_seconds * 1.5 if hung else _REPORT_SECONDS)
            if self._tasks or self._leases_broken:
                continue
            if self.travel and not all(worker.quiet for worker in self.workers):
                was_quiet = False
            elif was_quiet:
                return
            else:
                was_quiet = True

    def check_tiers(self):
        for worker in self.workers if self.travel else ():
            for store, blocks in worker.stores.items():
                if store.used_bytes > store.capacity_bytes:
                    self.breaches.append(f"The {store.tier} tier is over its bound.")
                if any(
                    self.ledger.owner_of(data) in self.ledger.reset_at for data in blocks.values()
                ):
                    self.breaches.append(f"A block in the {store.tier} tier survived a reset.")

    async def close(self):
        for router in self.routers:
            await router.close()
        for worker in self.workers:
            worker.kill()

    def _spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))

    def _start_worker(self, weights, prefill_only):
        chance, windows = self.chance, self.layout.windows
        step_tokens, max_running = chance.choice(self._size.step_tokens), chance.choice((2, 8, 8))
        least = peak_pages(windows, CONTEXT, step_tokens) + len(windows)
        model = ToyModel(self.layout, least * chance.choice((1, 1, 1, 2, 6)), weights, max_running)
        style = chance.choice(("plain", "drafts", "overlap", "pipeline"))
        if style in ("overlap", "pipeline"):
            model.steps_in_flight, model.feeds_sampled = 2, style == "overlap"
        make_worker = SimWorker
        if self.travel:
            make_worker = partial(
                TieredWorker,
                cluster=self,
                host_bytes=chance.choice((0, 0, 0, *_TIER_BYTES)),
                disk=self.disk if chance.random() < 0.9 else None,
                always_load=chance.random() < 0.3,
                prefill_only=prefill_only,
            )
        worker = make_worker(
            next(self._names),
            model,
            max_context=CONTEXT,
            step_tokens=step_tokens,
            max_running=max_running,
            drafts=3 if style == "drafts" else 0,
            lease_seconds=self._size.stall_seconds * chance.choice((1, 1, 0.5)),
            heartbeat_seconds=self._size.stall_seconds / 4,
        )
        model.on_plan = partial(self._on_plan, worker)
        self.workers.append(worker)
        self.every_worker.append(worker)
        for router in self.routers:
            self._spawn(self._link(router, worker))

    def _on_plan(self, worker, plan):
        if self.travel:
            worker.watch(plan)
        if len(plan) > 1:
            links = (link for link in self.links if link.worker is worker)
            alone = {job_id for link in links for job_id in link.alone}
            if any(span.seq in alone for span in plan):
                self.breaches.append("A job that was to run alone shared a step.")

    async def _link(self, router, worker):
        route = self._routes[router, worker]
        await route.wait()
        await worker.thawed.wait()
        if router in self.routers and worker in self.workers and worker not in self._leaving:
            link = SimLink(worker, route, lambda: self.chance.choice((0.001, 0.001, 0.002, 0.04)))
            self.links.append(link)
            router.pool.attach(worker.id, worker.info, link)

    def _on_lost(self, router, worker_id, loss):
        self.happened[f"lost: {loss}"] += 1
        for worker in self.workers:
            if worker.id == worker_id and worker not in self._leaving:
                self._spawn(self._mend(router, worker))

    async def _mend(self, router, worker):
        await asyncio.sleep(self.chance.choice((0.01, 0.5)))
        hung = not (worker.thawed.is_set() and worker.stepping.is_set())
        if worker.dead or (hung and self.chance.random() < 0.5):
            await self._replace(worker)
        else:
            await worker.stepping.wait()
            await self._link(router, worker)

    async def _replace(self, worker):
        if worker in self.workers:
            self.workers.remove(worker)
            worker.kill()
            for router in self.routers:
                router.pool.detach(worker.id)
            await asyncio.sleep(self.chance.choice((0.05, 1)))
            self._start_worker(worker.model.weights, worker.info.prefill_only)
