"""The faults that befall a seed's cluster."""

import asyncio

from instep_core.errors import OverloadedError, UnavailableError
from instep_workers.kv_transfer.tasks import AskTask, ClearTask, LoadTask
from tests.simulator.cluster import Cluster

FAULTS = ("crash", "freeze", "stall", "partition", "drain", "memory", "reset", "vanish")
DISK_FAULTS = ("fill", "wipe")


class FaultyCluster(Cluster):
    """A cluster with a method for each fault, which takes the worker that it strikes."""

    def __init__(self, chance, files, size):
        super().__init__(chance, files, size)
        self._aimed_faults = chance.choice(size.aimed_faults)

    def inject(self, fault, victim=None):
        candidates = [w for w in self.workers if not w.dead and victim in (w, None)]
        if candidates := [w for w in candidates if victim or w not in self._leaving]:
            self._spawn(getattr(self, f"_{fault}")(self.chance.choice(candidates)))

    def inject_later(self, seconds, fault, victim=None):
        self._spawn(self._strike(seconds, fault, victim))

    def copy_began(self, worker, task):
        """A copy is over so soon that a fault at a random time would seldom meet it."""
        if isinstance(task, LoadTask | AskTask):
            ends = [worker, self.find(task.peer)] if task.peer else [worker]
            faults = ("crash", "crash", "reset", "reset", "drain", "freeze", "stall", "evict")
            self._aim(0.2, faults, ends)
        elif not isinstance(task, ClearTask):
            self._aim(0.02, ("crash", "reset", "reset"), [worker])

    def _aim(self, odds, faults, victims):
        chance = self.chance
        if self._aimed_faults and chance.random() < odds:
            self._aimed_faults -= 1
            seconds = chance.choice((0, 0.002, 0.03))
            self.inject_later(seconds, chance.choice(faults), chance.choice(victims))

    async def _strike(self, seconds, fault, victim):
        await asyncio.sleep(seconds)
        self.inject(fault, victim)

    def _on_plan(self, worker, plan):
        super()._on_plan(worker, plan)
        if worker.engine.scheduler.running[plan[0].seq].started:
            self._aim(0.2, ("drain", "drain", "drain", "crash", "preempt", "preempt"), [worker])

    async def _hold(self, event, fault):
        """For less than the stall timeout, about as long, or longer."""
        self.happened[fault] += 1
        self._leases_broken = True
        event.clear()
        await asyncio.sleep(self._size.stall_seconds * self.chance.choice((0.1, 0.95, 1.3, 2)))
        event.set()

    async def _crash(self, worker):
        self.happened["crash"] += 1
        for other in self.workers if self.travel else ():
            for task in other.copier.tasks:
                if other is worker:
                    self.happened[f"crash during {type(task).__name__}"] += 1
                elif getattr(task, "peer", "") == worker.id:
                    self.happened[f"peer's crash during {type(task).__name__}"] += 1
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
        if worker in self._leaving:
            return
        self.happened["drain"] += 1
        self._leaving.add(worker)
        timeout = self.chance.choice((0, 0, 0, 0.1, 60))
        self._aim(0.3, ("reset",), [None])
        await asyncio.gather(*(router.pool.drain(worker.id, timeout) for router in self.routers))
        if self.travel:
            await worker.stop()
        await self._replace(worker)

    async def _memory(self, worker):
        self.happened["memory"] += 1
        worker.model.short_of_memory = True

    async def _evict(self, worker):
        """As other traffic would, it pushes some or all idle pages and snapshots off the device."""
        self.happened["evict"] += 1
        share = self.chance.choice((0.3, 1, 1))
        for pool in filter(None, (worker.model.storage.pages, worker.model.storage.slots)):
            left = pool.idle * (1 - share)
            while pool.idle > left:
                pool.evict()
        worker.wake()

    async def _preempt(self, worker):
        """As other traffic would, it takes a running sequence's pages."""
        scheduler = worker.engine.scheduler
        if scheduler.running and not worker.engine.in_flight:
            scheduler.preempt(next(reversed(scheduler.running.values())))
            await self._evict(worker)

    async def _reset(self, _):
        router = self.chance.choice(self.routers)
        handles, dead = list(router.pool.workers.values()), [w for w in self.every_worker if w.dead]
        resets = {worker: worker.resets for worker in self.every_worker} if self.travel else {}
        try:
            await router.reset_cache()
        except (OverloadedError, UnavailableError):
            return
        self.happened["reset"] += 1
        if not self.travel:
            return
        # It binds the workers that stayed linked throughout, and what the dead left on the disk.
        bound = [h.link.worker for h in handles if router.pool.workers.get(h.id) is h]
        if any(store.tier == "disk" for worker in bound for store in worker.stores):
            bound += dead
        now = asyncio.get_running_loop().time()
        for worker in bound:
            for owner, _ in worker.arrivals.values():
                if owner.resets <= resets[worker]:
                    self.ledger.reset_at.setdefault(owner, now)
        self.check_tiers()

    async def _fill(self, _):
        if self.disk:
            self.happened["fill"] += 1
            self.disk.full = True
            await asyncio.sleep(0.5)
            self.disk.full = False

    async def _wipe(self, _):
        """Its files are deleted, and no worker is told."""
        if self.disk:
            self.happened["wipe"] += 1
            self.disk.files.clear()

    async def _vanish(self, _):
        """The router's machine is gone, so no worker hears a last word from it."""
        if len(self.routers) > 1:
            self.happened["vanish"] += 1
            self._leases_broken = True
            router = self.routers.pop()
            for link in self.links:
                if any(link is handle.link for handle in router.pool.workers.values()):
                    link.send = lambda commands: None
                    link.disconnect = lambda: None
            await router.close()
