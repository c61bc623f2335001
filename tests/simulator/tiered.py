"""A simulated worker with tiers and peers."""

import asyncio
from collections import deque
from dataclasses import replace
from functools import partial

from instep_workers.kv_stores.host import HostStore
from instep_workers.kv_transfer.exchange import FLUSH_SECONDS
from instep_workers.kv_transfer.transfer import Transfer
from tests.simulator.copies import SimCopier
from tests.simulator.machines import SimWorker, resolve
from tests.simulator.memory import Owner, ToyMemory
from tests.simulator.stores import SimDiskStore


class _Transfer(Transfer):
    """What `Exchange` does with threads: peers' questions wait for the engine's turn."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.queries = deque()

    @property
    def due(self):
        return bool(self.queries) or super().due

    def collect(self):
        super().collect()
        while self.queries:
            query, answer = self.queries.popleft()
            self.offers.ask(query, partial(resolve, answer))

    def close(self):
        """It cannot block, so `TieredWorker.stop` does the waiting."""


class TieredWorker(SimWorker):
    """Real loading, saving and offering. It records whose each job is, for the cluster's ledger."""

    def __init__(self, id, model, cluster, *, host_bytes, disk, always_load, prefill_only, **rest):
        super().__init__(id, model, **rest)
        self.stopping = False
        self.resets = 0
        self.arrivals = {}
        """Each job's owner and time of arrival."""
        self._happened = cluster.happened
        self._unstarted = {}
        self._answers = []
        engine, scope = self.engine, f"toy-{model.weights}"
        self.info = replace(self.info, block_scope=scope, prefill_only=prefill_only)
        self.memory = ToyMemory(model, cluster.ledger)
        object.__setattr__(model.storage, "copy_page", self.memory.copy_page)
        self.stores = {}
        """Each with the dict of its blocks."""
        if host_bytes:
            host = HostStore(host_bytes)
            self.stores[host] = host._blocks
        if disk:
            self.stores[SimDiskStore(disk, scope, self.wake)] = disk.files
        self.copier = SimCopier(self, self.stores, cluster)
        self.transfer = _Transfer(
            engine,
            self.memory.format,
            scope,
            list(self.stores),
            self.copier,
            self._loop.time,
            has_peers=True,
            always_load=always_load,
        )
        engine.attach(self.transfer)
        for name in ("submit", "cancel", "reset_cache"):
            setattr(engine, name, partial(getattr(self, f"_{name}"), getattr(engine, name)))
        # A step takes no time on the engine's clock, and loads are weighed against its rate.
        step_size, record = engine.scheduler.step_size, engine.scheduler.step_size.record
        step_size.record = lambda rows, _: record(rows, self._step_seconds(rows))
        self.wake()

    @property
    def quiet(self):
        polling = any(store.tier == "disk" and store.polling for store in self.stores)
        return not (self.transfer.copying or self.transfer.offers._questions or polling)

    def poll_tiers(self):
        """As a real worker does: a read or an abandoned copy may change a tier unheard."""
        if self.stores:
            self.wake()

    def watch(self, plan):
        for span in plan:
            job = self._unstarted.pop(span.seq, None)
            self.memory.watch(span, self.arrivals[span.seq][0], first=job is not None)
            if job and job.peer and span.start == len(job.prompt) + len(job.generated) - 1:
                self._happened["whole prefill handed over"] += job.peer.computing
                self._happened["stream moved with its pages"] += bool(job.generated)

    async def offer_blocks(self, query):
        self._answers.append(answer := self._loop.create_future())
        self.transfer.queries.append((query, answer))
        self.wake()
        return await answer

    async def read_blocks(self, keys):
        return list(self.copier.read([(key, self.transfer.offers.origin(key)) for key in keys]))

    async def stop(self):
        if self.dead or not self.stores:
            return
        self.stopping = True
        self._task.cancel()
        self.engine.close()
        deadline = self._loop.time() + FLUSH_SECONDS
        while self.transfer.copying and not self.dead and self._loop.time() < deadline:
            self.transfer.collect()
            self.transfer.dispatch()
            await asyncio.sleep(0.1)
        self._happened["clean stop"] += 1

    def kill(self):
        if not self.dead:
            for store in self.stores:
                store.close()
        super().kill()
        for answer in self._answers:
            resolve(answer)

    def _submit(self, submit, job, constraint=None):
        submit(job, constraint)
        self.arrivals[job.id] = Owner(self.id, self.resets, job.cache_salt), self._loop.time()
        self._unstarted[job.id] = job

    def _cancel(self, cancel, job_id):
        if (sequence := self.engine.scheduler.waiting.get(job_id)) and sequence.loading:
            self._happened["cancellation while loading"] += 1
        cancel(job_id)

    def _reset_cache(self, reset_cache):
        self.resets += 1
        self._happened.update({f"reset during {type(task).__name__}" for task in self.copier.tasks})
        reset_cache()
