"""A seed's cluster, the supervisor that mends it, and the faults that befall it."""

import asyncio
from collections import Counter, defaultdict
from functools import partial
from itertools import count

from instep_core.errors import OverloadedError, UnavailableError
from instep_workers.kv_cache.storage import peak_pages
from tests.simulator.machines import STALL_SECONDS, SimLink, SimWorker, make_router, opened
from tests.simulator.model import Layout, ToyModel

CONTEXT = 160
LAYOUTS = (Layout(), Layout((20,)), Layout((None, 5, 33)), Layout(recurrent=True))
FAULTS = ("crash", "freeze", "stall", "partition", "drain", "memory", "reset", "vanish")


class Cluster:
    def __init__(self, chance, files):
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
        config = {
            "routing": chance.choice(("cache-aware", "cache-aware", "round-robin")),
            "max_jobs_per_worker": chance.choice((3, 512, 512)),
        }
        self.routers = [make_router(files, **config) for _ in range(chance.choice((1, 2, 2, 3)))]
        self.every_router = list(self.routers)
        for router in self.routers:
            router.pool.on_lost = partial(self._on_lost, router)
        for _ in range(chance.choice((1, 2, 3))):
            self._start_worker(weights=chance.choice((0, 0, 0, 0, 7)))

    def inject(self, fault):
        if candidates := [w for w in self.workers if not w.dead and w not in self._leaving]:
            self._spawn(getattr(self, f"_{fault}")(self.chance.choice(candidates)))

    async def settle(self):
        """Until every fault is over, and every lease that it broke has run out."""
        while True:
            while self._tasks:
                await self._tasks.pop()
            await asyncio.sleep(STALL_SECONDS * 1.5)
            if not self._tasks:
                return

    async def close(self):
        for router in self.routers:
            await router.close()
        for worker in self.workers:
            worker.kill()

    def _spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))

    def _start_worker(self, weights):
        chance, windows = self.chance, self.layout.windows
        step_tokens, max_running = chance.choice((24, 64)), chance.choice((2, 8, 8))
        least = peak_pages(windows, CONTEXT, step_tokens) + len(windows)
        model = ToyModel(self.layout, least * chance.choice((1, 1, 1, 2, 6)), weights, max_running)
        style = chance.choice(("plain", "drafts", "overlap", "pipeline"))
        if style in ("overlap", "pipeline"):
            model.steps_in_flight, model.feeds_sampled = 2, style == "overlap"
        worker = SimWorker(
            next(self._names),
            model,
            max_context=CONTEXT,
            step_tokens=step_tokens,
            max_running=max_running,
            drafts=3 if style == "drafts" else 0,
            lease_seconds=STALL_SECONDS * chance.choice((1, 1, 0.5)),
        )
        model.on_plan = partial(self._check_alone, worker)
        self.workers.append(worker)
        self.every_worker.append(worker)
        for router in self.routers:
            self._spawn(self._link(router, worker))

    def _check_alone(self, worker, plan):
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
            self._start_worker(worker.model.weights)

    async def _hold(self, event, fault):
        """For less than the stall timeout, about as long, or longer."""
        self.happened[fault] += 1
        event.clear()
        await asyncio.sleep(STALL_SECONDS * self.chance.choice((0.1, 0.95, 1.3, 2)))
        event.set()

    async def _crash(self, worker):
        self.happened["crash"] += 1
        worker.kill()
        await asyncio.sleep(self.chance.choice((0, 0.2)))
        await self._replace(worker)

    async def _freeze(self, worker):
        await self._hold(worker.thawed, "freeze")

    async def _stall(self, worker):
        await self._hold(worker.stepping, "stall")

    async def _partition(self, worker):
        await self._hold(self._routes[self.chance.choice(self.routers), worker], "partition")

    async def _drain(self, worker):
        self.happened["drain"] += 1
        self._leaving.add(worker)
        timeout = self.chance.choice((0, 0.1, 60))
        await asyncio.gather(*(router.pool.drain(worker.id, timeout) for router in self.routers))
        await self._replace(worker)

    async def _memory(self, worker):
        self.happened["memory"] += 1
        worker.model.short_of_memory = True

    async def _reset(self, _):
        try:
            await self.chance.choice(self.routers).reset_cache()
            self.happened["reset"] += 1
        except (OverloadedError, UnavailableError):
            pass

    async def _vanish(self, _):
        """The router's machine is gone, so no worker hears a last word from it."""
        if len(self.routers) > 1:
            self.happened["vanish"] += 1
            router = self.routers.pop()
            for link in self.links:
                if any(link is handle.link for handle in router.pool.workers.values()):
                    link.send = lambda commands: None
                    link.disconnect = lambda: None
            await router.close()
